#include "core/model/transformer.h"

#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include "core/kernels/device.h"
#include "core/model/layers/repeated_tokens.h"
#include "tests/support/tiny_model.h"

namespace conclave {
namespace {

// A model on one rank, with a fixed micro-batch.
struct Local {
  explicit Local(const Config& config, Kernels chosen = open_cpu()->tuned_kernels({}))
      : kernels(std::move(chosen)),
        parameters(ModelSpec(config).parameters,
                   {at::kCPU, at::kFloat, {3, {0, 1, 2, 3, 4}}, true}),
        model(ModelSpec(config), {parameters, kernels, dispatchers}, ModelSpec(config).whole()),
        totals(config.model.num_layers, config.moe.num_experts, at::kCPU),
        layers(config.model.num_layers) {
    parameters.load(initial_weights(config));
  }

  // `sequences` is [count, T + 1].
  static Batch batch_of(const Tensor& sequences) {
    return {sequences.slice(1, 0, -1).contiguous(), sequences.slice(1, 1).contiguous()};
  }

  void evaluate(const Tensor& sequences) const {
    const Batch batch = batch_of(sequences);
    MicroBatchState state{batch};
    forward(state, /*recomputes=*/false);
    model.head_alone(state, &totals);
  }

  // The logits that follow these tokens of a sequence.
  [[nodiscard]] Tensor extend(const Tensor& next, SequenceState& sequence) const {
    Tensor logits;
    const std::unique_ptr<Device> cpu = open_cpu();
    Batch batch =
        Batch::continuing({{&sequence, std::span(pointer<int32_t>(next), next.numel())}}, *cpu);
    batch.logits = &logits;
    MicroBatchState state{batch};
    forward(state, /*recomputes=*/false);
    model.head_alone(state, nullptr);
    sequence.length += next.numel();
    return logits[0];
  }

  void forward(MicroBatchState& state, bool recomputes) const {
    model.embed(state);
    for (int64_t layer = 0; layer < layers; ++layer) {
      if (recomputes) Transformer::save_input(layer, state);
      model.start(layer, state, &totals);
      model.dispatch(layer, state);
      model.run_experts(layer, state);
      model.finish(layer, state);
      if (recomputes) Transformer::drop_activations(layer, state);
    }
  }

  // Returns all gradients, end to end.
  [[nodiscard]] Tensor train(bool recomputes = false) const {
    const int64_t key = 7;
    const Batch plain = batch_of(tokens);
    return train_on(
        {.inputs = plain.inputs, .targets = plain.targets, .step_key = &key, .first_token = 18},
        recomputes);
  }

  [[nodiscard]] Tensor train_on(Batch batch, bool recomputes) const {
    batch.loss_scale = at::scalar_tensor(1.0F / 27);
    batch.router_loss_scale = 0.5F;
    MicroBatchState state{batch};
    forward(state, recomputes);
    model.head_and_loss(state, *objective, totals);
    for (int64_t layer = layers - 1; layer >= 0; --layer) {
      if (recomputes) model.recompute(layer, state);
      model.start_backward(layer, state);
      model.run_experts_backward(layer, state);
      model.finish_backward(layer, state);
    }
    model.embed_backward(state);
    std::vector<Tensor> gradients;
    for (const Bucket& bucket : parameters.buckets()) gradients.push_back(bucket.grad);
    return at::cat(gradients);
  }

  Tensor tokens = at::arange(30, at::kInt).square().remainder(67).view({3, 10});
  std::unique_ptr<const Objective> objective = make_objective({});
  Kernels kernels;
  Parameters parameters;
  std::vector<SharedDispatcher> dispatchers{3, std::make_shared<LocalDispatcher>()};
  Transformer model;
  Totals totals;
  int64_t layers;
};

TEST(Model, CpuAndGpuKernelsGiveTheReferenceGradients) {
  for (const Config& config : tiny_configs()) {
    const Local reference(config, reference_kernels());
    const Tensor expected = reference.train();
    const Local tuned(config);
    EXPECT_TRUE(tuned.train().allclose(expected, 1e-4, 1e-6));
    EXPECT_TRUE(tuned.totals.all.allclose(reference.totals.all));
  }
}

TEST(Model, RecomputingChangesNoBit) {
  for (const Config& config : tiny_configs()) {
    const Local plain(config);
    const Local recomputing(config);
    EXPECT_TRUE(recomputing.train(/*recomputes=*/true).equal(plain.train()));
    EXPECT_TRUE(recomputing.totals.all.equal(plain.totals.all));
  }
}

TEST(Model, ExpertsThatSkipRepeatedTokensGiveTheSameGradientsAndTotals) {
  const std::unique_ptr<Device> cpu = open_cpu();
  // A document branches off, is a mere start, goes on past the one before, or differs at once.
  const Documents documents{.inputs = {5, 6, 7, 8, 5, 6, 9, 8, 5, 6, 5, 6, 5, 4, 6},
                            .targets = {-1, 7, 8, 1, -1, 9, 8, 2, 6, 3, -1, 5, 4, 6, 1},
                            .lengths = {4, 4, 2, 3, 2}};
  Batch batch = Batch::of(documents, *cpu);
  batch.repeats = RepeatedTokens::find(documents, *cpu);
  ASSERT_TRUE(batch.repeats);
  EXPECT_TRUE(batch.repeats->places.flatten().equal(
      at::tensor({0, 1, 2, 3, 0, 1, 4, 5, 0, 1, 0, 1, 6, 7, 8}, at::kInt)));
  EXPECT_FALSE(RepeatedTokens::find({.inputs = {5, 6, 6, 5}, .lengths = {2, 2}}, *cpu));
  for (const Config& config : tiny_configs()) {
    const Local plain(config, reference_kernels());
    const Tensor expected = plain.train_on(Batch::of(documents, *cpu), /*recomputes=*/false);
    for (const bool recomputes : {false, true}) {
      const Local skipping(config);
      EXPECT_TRUE(skipping.train_on(batch, recomputes).allclose(expected, 1e-4, 1e-6));
      EXPECT_TRUE(skipping.totals.all.allclose(plain.totals.all));
    }
  }
}

TEST(Model, EvaluatingTwiceGivesTheSameBits) {
  const Local local(tiny_config(false));
  local.evaluate(local.tokens);
  const Tensor first = local.totals.all.clone();
  local.totals.all.zero_();
  local.evaluate(local.tokens);
  EXPECT_TRUE(local.totals.all.equal(first));
}

TEST(Model, CachedDecodingPredictsWhatAFullPassDoes) {
  for (const Config& config : tiny_configs()) {
    const Local local(config);
    for (const Bucket& bucket : local.parameters.buckets()) bucket.value.mul_(5);
    const Tensor sequence = local.tokens[1];
    local.evaluate(sequence.view({1, -1}));
    SequenceState cache = local.model.new_sequence();
    double loss = 0;
    for (int64_t i = 0; i < 9; ++i) {
      const Tensor logits = local.extend(sequence.narrow(0, i, 1), cache);
      loss -= logits.log_softmax(0)[sequence[i + 1].item<int64_t>()].item<double>();
    }
    EXPECT_NEAR(loss, local.totals.cross_entropy.item<double>(), 1e-3);
  }
}

TEST(Model, ARewoundSequenceHasForgottenItsLaterTokens) {
  for (const Config& config : tiny_configs()) {
    const Local local(config);
    SequenceState rewound = local.model.new_sequence();
    SequenceState direct = local.model.new_sequence();
    for (SequenceState* sequence : {&rewound, &direct})
      std::ignore = local.extend(local.tokens[0].narrow(0, 0, 3), *sequence);
    std::ignore = local.extend(local.tokens[1].narrow(0, 0, 4), rewound);
    const RecurrentConfig& recurrent = config.model.recurrent;
    const bool can_rewind = recurrent.delta_layers.empty() && recurrent.mamba_layers.empty();
    ASSERT_EQ(rewound.rewind(3), can_rewind);
    if (!can_rewind) continue;
    const Tensor next = local.tokens[2].narrow(0, 0, 2);
    EXPECT_TRUE(local.extend(next, rewound).equal(local.extend(next, direct)));
  }
}

TEST(Model, RefusesAMissingWeightAndOneThatNoLayerTakes) {
  const Local local(tiny_config(true));
  const auto builds_with = [&](const Config& config) {
    return [&local, config] {
      const Transformer model(ModelSpec(config),
                              {local.parameters, local.kernels, local.dispatchers},
                              ModelSpec(config).whole());
    };
  };
  const auto fails_naming = [](const char* name) {
    return testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr(name));
  };
  Config config = tiny_config(true);
  config.model.qkv_bias = true;
  EXPECT_THAT(builds_with(config), fails_naming("layers.0.attention.qkv_bias"));
  config = tiny_config(true);
  config.model.qk_norm = false;
  EXPECT_THAT(builds_with(config), fails_naming("layers.0.attention.query_norm"));
}

TEST(Router, LearnsFromTheTaskWithTopOne) {
  Config config = tiny_config(true);
  config.moe = {{5, 1, false, false, BalanceLoss::none, 0, 0}, 16, Activation::swiglu};
  const Local local(config);
  std::ignore = local.train();
  EXPECT_GT(local.parameters.at("layers.0.moe.router").grad.abs().max().item<float>(), 1e-7);
}

TEST(Router, LayersThatCollapseOnOppositeExpertsDoNotCancel) {
  Config config = tiny_config(true);
  config.moe = {{5, 1, false, false, BalanceLoss::switch_loss, 0.1, 0}, 16, Activation::swiglu};
  const Local local(config);
  local.parameters.at("token_embedding").value.fill_(1);
  local.parameters.at("layers.0.moe.router").value[0].fill_(1);
  local.parameters.at("layers.1.moe.router").value[1].fill_(1);
  local.evaluate(local.tokens);
  EXPECT_NEAR(local.totals.router_losses.mean(0)[0].item<double>(), 5, 1e-3);  // E, not E / 2
}

}  // namespace
}  // namespace conclave
