// Every rank also trains alone, and compares its shards in the job with the same slices of that.

#include "parallel/train/trainer.h"

#include <ATen/ATen.h>

#include "parallel/generate/single_generator.h"
#include "parallel/train/evaluation.h"
#include "tests/support/files.h"
#include "tests/support/ranks.h"
#include "tests/support/tiny_model.h"

namespace conclave {
namespace {

Sequences make_data(const Config& config, int64_t sequences) {
  std::vector<uint16_t> tokens(sequences * config.model.context_length + 1);
  for (size_t i = 0; i < tokens.size(); ++i)
    tokens[i] = random_bits(1, i % 50) % config.model.vocab_size;
  const Folder folder;
  return {{{Corpus({folder.write("tokens", token_file(tokens))})}},
          config.model.context_length,
          config.model.vocab_size,
          1};
}

// Shapes and types that the fused products cannot take still go the library's way.
GpuOptions options_for(const Config& config, const Device& device) {
  const bool fuses = device.cutlass_runner() != nullptr;
  return {{fuses, fuses}, static_cast<int>(config.parallel.nccl_sms)};
}

struct Training {
  Training(const Config& config, std::shared_ptr<Communicator> group, int expert_group_size,
           const Device& device = ranks().device, const std::vector<int>& hosts = {})
      : mesh(std::move(group), expert_group_size, hosts, static_cast<int>(config.parallel.pipeline),
             static_cast<int>(config.parallel.context)),
        data(make_data(config, 40)),
        trainer(config,
                {config, device, mesh, device.compute_type(config.train.precision),
                 options_for(config, device)},
                data) {
    trainer.start_from(initial_weights(config));
  }

  [[nodiscard]] Weight operator[](const std::string& name) const {
    return trainer.model().parameters().at(name);
  }

  Mesh mesh;
  Sequences data;
  Trainer trainer;
};

// Calls test(the job, one rank alone) for each expert-group size. From 3 ranks on, they also stand
// for two hosts that take turns, so that tokens are relayed.
void for_each_layout(const Config& config, const std::function<void(Training&, Training&)>& test) {
  for (int size = 1; size <= ranks().link->size(); ++size) {
    if (ranks().link->size() % size != 0) continue;
    SCOPED_TRACE(concat("expert groups of ", size, ", ", config.moe.num_experts, " experts"));
    for (int host_count = 1; host_count <= (size > 1 && ranks().link->size() > 2 ? 2 : 1);
         ++host_count) {
      SCOPED_TRACE(plural(host_count, "host"));
      std::vector<int> hosts(ranks().link->size());
      for (int rank = 0; rank < std::ssize(hosts); ++rank) hosts[rank] = rank % host_count;
      Training job(config, ranks().link, size, ranks().device, hosts);
      Training alone(config, single_rank(), 1);
      test(job, alone);
    }
  }
}

// Likewise for each number of stages, with and without sharded weights, other than the plain
// layouts. Two hosts take turns, so that the stages are not in the order of the ranks.
void for_each_split(Config config, const std::function<void(Training&, Training&)>& test) {
  const int count = ranks().link->size();
  config.model.num_layers = 4;
  const Config plain = config;
  std::vector<int> hosts(count);
  for (int rank = 0; rank < count; ++rank) hosts[rank] = rank % 2;
  for (int stages = 1; stages <= count; ++stages) {
    for (int size = 1; size <= count; ++size) {
      for (const bool is_sharded : {false, true}) {
        if (count % (stages * size) != 0 || stages == (is_sharded ? count : 1)) continue;
        SCOPED_TRACE(
            concat(stages, " stages, expert groups of ", size, is_sharded ? ", sharded" : ""));
        config.parallel.pipeline = stages;
        config.parallel.shard_weights = is_sharded;
        Training job(config, ranks().link, size, ranks().device, hosts);
        Training alone(plain, single_rank(), 1);
        test(job, alone);
      }
    }
  }
}

// Likewise for each size of context group, with expert groups of one rank and of all. The first and
// the last rank stand for a host of their own.
void for_each_context(Config config, const std::function<void(Training&, Training&)>& test) {
  const int count = ranks().link->size();
  const Config plain = config;
  std::vector<int> hosts(count, 1);
  hosts.front() = hosts.back() = 0;
  for (int size = 2; size <= count; ++size) {
    if (count % size != 0) continue;
    for (const int experts : {1, count}) {
      SCOPED_TRACE(concat(size, " ranks to a sequence, expert groups of ", experts));
      config.parallel.context = size;
      Training job(config, ranks().link, experts, ranks().device, hosts);
      Training alone(plain, single_rank(), 1);
      test(job, alone);
    }
  }
}

// With equal scores every token chooses the first experts.
void zero_routers(const Training& training) {
  for (const int64_t layer : training.trainer.model().spec().moe_layers) {
    if (training.trainer.model().part().has_layer(layer))
      training[BlockNames(layer).feed_forward + "router"].value.zero_();
  }
}

// Each parameter is held to 1e-5 of its own largest gradient, and an exact one to every bit.
void expect_same_gradients(Training& job, Training& alone) {
  job.trainer.compute_gradients();
  alone.trainer.compute_gradients();
  for (const Shard& shard : job.trainer.store().shards()) {
    for (const Segment& segment : shard.segments) {
      const Tensor whole = alone[segment.name].grad.flatten().cpu();
      const Tensor difference = shard.grad.narrow(0, segment.offset, segment.size).cpu() -
                                whole.narrow(0, segment.start, segment.size);
      const double tolerance = whole.scalar_type() == at::kDouble ? 0 : 1e-5;
      EXPECT_LE(difference.abs().max().item<double>(), tolerance * whole.abs().max().item<float>())
          << segment.name;
    }
  }
}

void expect_same_steps(Training& actual, Training& expected, double tolerance) {
  for (int step = 1; step <= 12; ++step) {
    actual.trainer.step();
    expected.trainer.step();
    const StepMetrics ours = actual.trainer.metrics();
    const StepMetrics theirs = expected.trainer.metrics();
    EXPECT_NEAR(ours.loss, theirs.loss, tolerance) << step;
    EXPECT_NEAR(ours.balance_loss, theirs.balance_loss, tolerance) << step;
    EXPECT_NEAR(ours.grad_norm, theirs.grad_norm, tolerance) << step;
    if (tolerance < 1e-3) {
      EXPECT_EQ(ours.expert_tokens, theirs.expert_tokens) << step;
    }
  }
}

TEST(Layouts, GiveOneRanksRawGradients) {
  for (const Config& config : tiny_configs()) for_each_layout(config, expect_same_gradients);
}

TEST(Layouts, GiveThemWithRanksThatHaveNoExpertOrNoMicroBatch) {
  Config config = tiny_config(true);
  config.moe.num_experts = 2;
  config.moe.top_k = 1;
  config.moe.normalize_top_k = false;
  config.train.batch_size = 2;
  config.train.recompute = true;
  for_each_layout(config, expect_same_gradients);
}

TEST(Layouts, GiveThemWhenEveryTokenGoesToOneRank) {
  Config config = tiny_config(true);
  config.moe.num_experts = 8;
  config.moe.use_noisy_top_k = false;
  const auto test = [](Training& job, Training& alone) {
    for (const Training* training : {&job, &alone}) zero_routers(*training);
    expect_same_gradients(job, alone);
    EXPECT_THAT(job.trainer.metrics().expert_tokens[1],
                testing::ElementsAre(81, 81, 0, 0, 0, 0, 0, 0));
  };
  for (const bool reproducible : {false, true}) {
    config.parallel.reproducible = reproducible;
    for_each_layout(config, test);
  }
}

TEST(Layouts, GiveOneRanksLossesAndNormsForADozenSteps) {
  for (const bool qwen3 : {false, true}) {
    for_each_layout(tiny_config(qwen3),
                    [](Training& job, Training& alone) { expect_same_steps(job, alone, 1e-4); });
  }
}

TEST(Layouts, GiveThemWithBiasGroupsSharedExpertsAndCapacity) {
  for_each_layout(steered_config(), [](Training& job, Training& alone) {
    expect_same_steps(job, alone, 1e-4);
    EXPECT_GT(job.trainer.metrics().dropped_share, 0.2);
    EXPECT_TRUE(
        job["layers.1.moe.selection_bias"].value.equal(alone["layers.1.moe.selection_bias"].value));
  });
  for_each_layout(steered_config(), expect_same_gradients);
}

TEST(Layouts, GiveThemWhileExpertsMove) {
  Config config = tiny_config(true);
  config.moe.num_experts = 9;
  config.moe.balance_loss = BalanceLoss::none;
  config.moe.use_noisy_top_k = false;
  for_each_layout(config, [](Training& job, Training& alone) {
    int moves = 0;
    for (int step = 1; step <= 8; ++step) {
      job.trainer.step();
      alone.trainer.step();
      EXPECT_NEAR(job.trainer.metrics().loss, alone.trainer.metrics().loss, 1e-4) << step;
      EXPECT_NEAR(job.trainer.metrics().grad_norm, alone.trainer.metrics().grad_norm, 1e-4) << step;
      moves += job.trainer.rebalance() ? 1 : 0;
    }
    EXPECT_EQ(moves > 0, job.mesh.expert_group->size() > 1);
  });
}

TEST(Layouts, GiveOneRanksBitsWhenReproducible) {
  for (Config config : tiny_configs()) {
    config.parallel.reproducible = true;
    config.train.precision = config.model.qk_norm ? Precision::bf16 : Precision::fp32;
    if (config.model.qkv_clip > 0 || config.model.kv_rank > 0) config.train.steps = 3;
    for_each_layout(config, [](Training& job, Training& alone) {
      expect_same_steps(job, alone, 0);
      job.trainer.rebalance();
      expect_same_gradients(job, alone);
    });
  }
}

TEST(Layouts, GiveTheSameBitsWithAndWithoutOverlap) {
  Config config = tiny_config(false);
  Training overlapping(config, ranks().link, ranks().link->size());
  config.parallel.overlap = false;
  Training waiting(config, ranks().link, ranks().link->size());
  expect_same_steps(overlapping, waiting, ranks().device.location().is_cpu() ? 0 : 1e-5);
}

TEST(Layouts, KeepReplicasIdenticalWhenExpertsIdleOnSome) {
  Config config = tiny_config(true);
  config.moe.num_experts = 24;  // more than a micro-batch's 18 choices
  config.train.micro_batch_size = 1;
  config.train.batch_size = 4;
  config.train.precision = Precision::bf16;
  for_each_layout(config, [](Training& job, Training& /*alone*/) {
    for (int step = 0; step < 3; ++step) job.trainer.step();
    job.trainer.gather_weights();
    for (const Shard& shard : job.trainer.store().shards()) {
      const Tensor copies = shard.bucket.value.repeat({shard.group->size(), 1});
      shard.group->all_gather(copies.flatten())->wait();
      EXPECT_TRUE(copies.equal(copies[0].expand_as(copies)));
      const Tensor master = at::empty(shard.value.sizes());
      shard.read(0, 0, std::span(pointer<float>(master), master.numel()));
      EXPECT_TRUE(shard.value.cpu().equal(master.to(shard.value.dtype())));
    }
  });
}

TEST(Layouts, CountEachValidationSequenceOnce) {
  const Config config = tiny_config(false);
  for_each_layout(config, [&](Training& job, Training& alone) {
    const Evaluation result = evaluate(job.trainer.model(), make_data(config, 5));
    EXPECT_EQ(result.tokens, 45);
    EXPECT_EQ(std::reduce(result.expert_tokens[0].begin(), result.expert_tokens[0].end()), 90);
    EXPECT_NEAR(result.loss, evaluate(alone.trainer.model(), make_data(config, 5)).loss, 1e-6);
  });
}

TEST(Contexts, GiveOneRanksRawGradients) {
  for (const Config& config : tiny_configs()) for_each_context(config, expect_same_gradients);
  for_each_context(steered_config(), expect_same_gradients);
}

// The last micro-batch has two blocks, so that some shares are empty.
TEST(Contexts, GiveOneRanksBitsWhenReproducible) {
  std::vector<Config> configs = tiny_configs();
  configs.push_back(steered_config());
  for (Config config : configs) {
    config.parallel.reproducible = true;
    config.parallel.token_block = 5;
    config.train.precision = config.model.qk_norm ? Precision::bf16 : Precision::fp32;
    config.train.recompute = config.model.qkv_bias;
    config.train.batch_size = 5;
    for_each_context(config, [&](Training& job, Training& alone) {
      EXPECT_EQ(evaluate(job.trainer.model(), make_data(config, 3)).loss,
                evaluate(alone.trainer.model(), make_data(config, 3)).loss);
      expect_same_gradients(job, alone);
      EXPECT_EQ(job.trainer.metrics().balance_loss, alone.trainer.metrics().balance_loss);
      EXPECT_EQ(job.trainer.metrics().expert_tokens, alone.trainer.metrics().expert_tokens);
    });
  }
}

// The learning rate is 0, so that the second step starts from the same weights on all layouts.
void expect_copies_to_change_nothing(Training& job, Training& alone) {
  for (Training* training : {&job, &alone}) training->trainer.step();
  const bool has_copies =
      on_any_rank(*ranks().session.world({}), !job.trainer.list_copies().empty());
  EXPECT_TRUE(has_copies || job.trainer.metrics().rank_imbalance < 1.2);
  expect_same_gradients(job, alone);
}

Config with_spare_slots(Config config, bool reproducible) {
  config.parallel.spare_experts = 2;
  config.parallel.reproducible = reproducible;
  config.parallel.token_block = 7;
  config.optimizer.lr = config.optimizer.min_lr = 0;
  return config;
}

TEST(Copies, GiveOneRanksRawGradients) {
  for (const bool reproducible : {false, true}) {
    for (const Config& base : {windowed_config(), mamba_config(), steered_config()})
      for_each_layout(with_spare_slots(base, reproducible), expect_copies_to_change_nothing);
  }
}

TEST(Copies, GiveThemInStagesAndWithSharedSequences) {
  for (const bool reproducible : {false, true}) {
    Config config = with_spare_slots(tiny_config(true), reproducible);
    for_each_split(config, expect_copies_to_change_nothing);
    config.train.recompute = true;
    for_each_context(config, expect_copies_to_change_nothing);
  }
}

TEST(Copies, EvenOutOneExpertThatTakesEveryToken) {
  for (const bool reproducible : {false, true}) {
    Config config = with_spare_slots(tiny_config(true), reproducible);
    config.moe.top_k = 1;
    config.moe.use_noisy_top_k = config.moe.normalize_top_k = false;
    config.train.micro_batch_size = 4;
    config.train.batch_size = 48;
    for_each_layout(config, [](Training& job, Training& alone) {
      for (Training* training : {&job, &alone}) {
        zero_routers(*training);
        training->trainer.step();
      }
      EXPECT_EQ(job.trainer.metrics().rank_imbalance, job.mesh.expert_group->size());
      expect_same_gradients(job, alone);
      EXPECT_EQ(job.trainer.metrics().rank_imbalance, 1);
    });
  }
}

TEST(Splits, GiveOneRanksRawGradients) {
  for (const Config& config : tiny_configs()) for_each_split(config, expect_same_gradients);
}

TEST(Splits, GiveThemWithAHeadThatTwoStagesShare) {
  for (const bool overlap : {false, true}) {
    Config config = tiny_config(/*qwen3=*/overlap);
    config.model.vocab_size = 9001;
    config.model.context_length = 32;
    config.train.batch_size = overlap ? 2 : 9;
    config.train.recompute = !overlap;
    config.parallel = {.overlap = overlap, .reproducible = !overlap, .token_block = 24};
    for_each_split(config, [](Training& job, Training& alone) {
      EXPECT_EQ(job.trainer.model().part().lent_head > 0, job.mesh.pipeline->size() > 1);
      expect_same_gradients(job, alone);
      EXPECT_NEAR(job.trainer.metrics().loss, alone.trainer.metrics().loss, 1e-6);
    });
  }
}

TEST(Splits, GiveOneRanksBitsWhileExpertsMoveAndInValidation) {
  Config config = steered_config();
  config.moe.num_experts = 9;
  config.parallel.reproducible = true;
  config.train.precision = Precision::bf16;
  config.optimizer.state_precision = StatePrecision::bf16;
  for_each_split(config, [&](Training& job, Training& alone) {
    int moves = 0;
    for (int step = 0; step < 3; ++step) {
      job.trainer.step();
      alone.trainer.step();
      moves += job.trainer.rebalance() ? 1 : 0;
    }
    EXPECT_EQ(moves > 0, job.mesh.expert_group->size() > 1);
    job.trainer.gather_weights();
    alone.trainer.gather_weights();
    EXPECT_EQ(evaluate(job.trainer.model(), make_data(config, 5)).loss,
              evaluate(alone.trainer.model(), make_data(config, 5)).loss);
    expect_same_gradients(job, alone);
  });
}

// The second prompt shares a start with the first, and its sequence outgrows the context.
TEST(Splits, GenerateOneRanksTokensFromATrainersModel) {
  const auto generate = [](Training& training, Communicator& all) {
    training.trainer.step();
    training.trainer.gather_weights();
    SingleGenerator generator(training.trainer.model(), all, 67);
    std::vector<int64_t> results;
    for (const auto& [prompt, count] : {std::pair{std::vector{5, 6, 7, 8}, 3}, {{5, 6, 9}, 12}}) {
      results.push_back(generator.submit(prompt).reused);
      for (int i = 0; i < count; ++i) results.push_back(generator.step({}).token);
    }
    return results;
  };
  Config config = tiny_config(false);
  config.parallel.reproducible = true;
  for_each_split(config, [&](Training& job, Training& alone) {
    const std::vector<int64_t> expected = generate(alone, *single_rank());
    EXPECT_EQ(expected[4], 2);
    EXPECT_EQ(generate(job, *ranks().session.world({})), expected);
  });
}

TEST(Shards, GiveBackEveryBitThatWasWritten) {
  Config config = tiny_config(true);
  config.train.precision = Precision::bf16;
  const Training alone(config, single_rank(), 1);
  const Shard& shard = alone.trainer.store().shards().front();
  ASSERT_TRUE(shard.low_bits.defined());
  at::manual_seed(1);
  const Tensor written = at::randn({3, 256});
  written[2].abs_();
  written[0].view(at::kInt).slice(0, 0, 64).bitwise_and_(~0xffff).bitwise_or_(0x8000);  // ties
  const auto row = [](const Tensor& all, int64_t i) {
    return std::span(pointer<float>(all[i]), all.size(1));
  };
  for (const auto& order : {std::array{0, 1, 2}, {2, 1, 0}}) {
    written[0].neg_();
    const Tensor read = at::zeros_like(written);
    for (const int i : order) shard.write(i, 3, row(written, i));
    for (const int i : order) shard.read(i, 3, row(read, i));
    EXPECT_TRUE(read.equal(written));
    EXPECT_TRUE(shard.value.narrow(0, 3, 256).cpu().equal(written[0].to(at::kBFloat16)));
  }
}

TEST(Clipping, CountsEachShardOnce) {
  for_each_layout(tiny_config(true), [](Training& job, Training& /*alone*/) {
    if (job.mesh.world->rank() == 0) job["final_norm"].grad[0].fill_(std::sqrt(20.0));
    if (job.mesh.world->rank() == 1) job["layers.0.moe.experts.up"].grad[0][0][0].fill_(10);
    const double expected = job.mesh.world->size() > 1 ? 10.954 : 4.472;
    const Tensor loss = job["final_norm"].grad.new_ones({});
    const ShardedModel& model = job.trainer.model();
    ParameterStore store(model.parameters(), model.runtime(), job.trainer.store().optimizer());
    EXPECT_NEAR(store.finish_reduction(loss).item<float>(), expected, 1e-3);
    if (job.mesh.world->rank() == 0) loss.fill_(INFINITY);
    EXPECT_TRUE(store.finish_reduction(loss).isnan().item<bool>());
  });
}

TEST(Clipping, InfinityInOneExpertStopsTheUpdateOnEveryRank) {
  for_each_layout(tiny_config(true), [](Training& job, Training& /*alone*/) {
    const Tensor before = job["token_embedding"].value.clone();
    if (job.mesh.world->rank() == job.mesh.world->size() - 1) {
      job["layers.1.moe.experts.down"].grad[0][0][0].fill_(INFINITY);
    }
    job.trainer.step();
    EXPECT_TRUE(job["token_embedding"].value.equal(before));
    job.trainer.step();
    EXPECT_EQ(job.trainer.skips().total, 1);
    EXPECT_EQ(job.trainer.skips().in_a_row, 0);
    EXPECT_FALSE(job["token_embedding"].value.equal(before));
    EXPECT_TRUE(job["layers.1.moe.experts.down"].value.isfinite().all().item<bool>());
  });
}

TEST(Clipping, ASkippedUpdateLeavesTheRoutersState) {
  Training job(steered_config(), ranks().link, 1);
  job["final_norm"].grad.fill_(NAN);
  job.trainer.step();
  EXPECT_FALSE(job["layers.0.moe.selection_bias"].value.any().item<bool>());
  EXPECT_TRUE(job["layers.0.moe.load_shares"].value.eq(1.0F / 6).all().item<bool>());
}

TEST(OneRank, MatchesTheReferenceKernelsOnTheCpu) {
  const auto cpu = open_cpu();
  for (const Config& base : {tiny_config(false), tiny_config(true), steered_config()}) {
    for (const Precision precision : {Precision::fp32, Precision::bf16}) {
      Config config = base;
      config.train.kernels = KernelChoice::reference;
      Training expected(config, single_rank(), 1, *cpu);
      config.train.kernels = KernelChoice::tuned;
      config.train.precision = precision;
      Training actual(config, single_rank(), 1);
      expect_same_steps(actual, expected, precision == Precision::fp32 ? 1e-4 : 5e-2);
    }
  }
}

TEST(OneRank, GivesTheRawGradientsOfTheReferenceKernelsOnTheCpu) {
  const auto cpu = open_cpu();
  for (Config config : {tiny_config(false), tiny_config(true), steered_config(), windowed_config(),
                        latent_config()}) {
    Training actual(config, single_rank(), 1);
    config.train.kernels = KernelChoice::reference;
    Training expected(config, single_rank(), 1, *cpu);
    expect_same_gradients(actual, expected);
  }
}

TEST(OneRank, ReplaysARecordedStep) {
  Config config = tiny_config(true);
  config.train.precision = Precision::bf16;
  Training expected(config, single_rank(), 1);
  if (expected.trainer.model().host_wait() != HostWait::none) {
    GTEST_SKIP() << "this GPU has no grouped product";
  }
  config.train.cuda_graph = true;
  Training replayed(config, single_rank(), 1);
  expect_same_steps(replayed, expected, 5e-3);
}

TEST(OneRank, BalanceLossKeepsItsWeightUnderAccumulation) {
  Config config = tiny_config(true);
  config.moe.num_experts = config.moe.top_k = 2;  // the counts are equal, however the batch is cut
  config.moe.z_loss_weight = 1;
  config.train.batch_size = 8;
  Training accumulating(config, single_rank(), 1);
  config.train.micro_batch_size = 8;
  Training at_once(config, single_rank(), 1);
  expect_same_gradients(accumulating, at_once);
  EXPECT_NEAR(accumulating.trainer.metrics().balance_loss, 1, 1e-6);
}

}  // namespace
}  // namespace conclave
