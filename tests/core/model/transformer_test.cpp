#include "core/model/transformer.h"

#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include "core/kernels/device.h"
#include "core/model/sampler.h"
#include "core/optim/lr_schedule.h"
#include "tests/support/tiny_model.h"

namespace conclave {
namespace {

// A model in one process, with a fixed micro-batch.
struct Local {
  explicit Local(const Config& config, Kernels chosen = open_cpu()->tuned_kernels())
      : kernels(std::move(chosen)),
        parameters(list_parameters(config.model, config.moe),
                   {at::kCPU, at::kFloat, {2, {0, 1, 2, 3, 4}}, true}),
        model(config, parameters, kernels, {2, std::make_shared<LocalDispatcher>()}),
        totals(config.model.num_layers, config.moe.num_experts, at::kCPU) {
    parameters.load(RandomWeights(list_parameters(config.model, config.moe), 1));
  }

  // All gradients, end to end.
  [[nodiscard]] Tensor train() const {
    const int64_t key = 7;
    model.train(std::array{TrainingBatch{tokens, {9, &key, 18, 0.5F}}}, 1.0F / 27, totals);
    std::vector<Tensor> gradients;
    for (const Bucket& bucket : parameters.buckets()) gradients.push_back(bucket.grad);
    return at::cat(gradients);
  }

  Tensor tokens = at::arange(30, at::kInt).square().remainder(67).view({3, 10});
  Kernels kernels;
  Parameters parameters;
  Transformer model;
  Totals totals;
};

TEST(Model, DefaultHasThePublishedSize) {
  const ParameterCounts counts = count_parameters({}, {});
  EXPECT_EQ(counts.total, 158'604'800);
  EXPECT_EQ(counts.active, 83'107'328);
}

TEST(Model, CpuAndGpuKernelsGiveTheReferenceGradients) {
  for (const bool qwen3 : {false, true}) {
    const Local reference(tiny_config(qwen3), reference_kernels());
    const Tensor expected = reference.train();
    const Local tuned(tiny_config(qwen3));
    EXPECT_TRUE(tuned.train().allclose(expected, 1e-4, 1e-6));
    EXPECT_TRUE(tuned.totals.all.allclose(reference.totals.all));
  }
}

TEST(Model, RecomputingChangesNoBit) {
  Config config = tiny_config(true);
  const Local plain(config);
  config.train.recompute = true;
  const Local recomputing(config);
  EXPECT_TRUE(recomputing.train().equal(plain.train()));
  EXPECT_TRUE(recomputing.totals.all.equal(plain.totals.all));
}

TEST(Model, EvaluatingTwiceGivesTheSameBits) {
  const Local local(tiny_config(false));
  local.model.evaluate(local.tokens, local.totals);
  const Tensor first = local.totals.all.clone();
  local.totals.all.zero_();
  local.model.evaluate(local.tokens, local.totals);
  EXPECT_TRUE(local.totals.all.equal(first));
}

TEST(Model, CachedDecodingPredictsWhatAFullPassDoes) {
  for (const bool qwen3 : {false, true}) {
    const Local local(tiny_config(qwen3));
    for (const Bucket& bucket : local.parameters.buckets()) bucket.value.mul_(5);
    const Tensor sequence = local.tokens[1];
    local.model.evaluate(sequence.view({1, -1}), local.totals);
    Transformer::Cache cache;
    double loss = 0;
    for (int64_t i = 0; i < 9; ++i) {
      const Tensor logits = local.model.decode(sequence.narrow(0, i, 1), cache);
      loss -= logits.log_softmax(0)[sequence[i + 1].item<int64_t>()].item<double>();
    }
    EXPECT_NEAR(loss, local.totals.cross_entropy.item<double>(), 1e-3);
  }
}

TEST(Router, LearnsFromTheTaskWithTopOne) {
  Config config = tiny_config(true);
  config.moe = {5, 1, false, 16, Activation::swiglu, false, BalanceLoss::none, 0, 0};
  const Local local(config);
  std::ignore = local.train();
  EXPECT_GT(local.parameters["layers.0.moe.router"].grad.abs().max().item<float>(), 1e-7);
}

TEST(Router, LayersThatCollapseOnOppositeExpertsDoNotCancel) {
  Config config = tiny_config(true);
  config.moe = {5, 1, false, 16, Activation::swiglu, false, BalanceLoss::switch_loss, 0.1, 0};
  const Local local(config);
  local.parameters["token_embedding"].value.fill_(1);
  local.parameters["layers.0.moe.router"].value[0].fill_(1);
  local.parameters["layers.1.moe.router"].value[1].fill_(1);
  local.model.evaluate(local.tokens, local.totals);
  EXPECT_NEAR(local.totals.router_losses.mean(0)[0].item<double>(), 5, 1e-3);  // E, not E / 2
}

TEST(Weights, ExpertsDifferAndDoNotDependOnWhoHoldsThem) {
  const Config config = tiny_config(false);
  const Catalogue catalogue = list_parameters(config.model, config.moe);
  const Parameters some(catalogue, {at::kCPU, at::kFloat, {{0}, {1, 3, 4}}, false, 3});
  some.load(RandomWeights(catalogue, 1));
  const Tensor all = Local(config).parameters["layers.1.moe.experts.up"].value;
  EXPECT_TRUE(
      some["layers.1.moe.experts.up"].value.equal(all.index_select(0, at::tensor({1, 3, 4}))));
  EXPECT_EQ(std::get<0>(at::unique_dim(all, 0)).size(0), 5);
  EXPECT_NEAR(all.std().item<float>(), 0.02, 0.002);
}

TEST(Schedule, WarmsUpThenDecaysToTheMinimum) {
  OptimizerConfig config{.lr = 1, .min_lr = 0.2, .warmup_steps = 10};
  const auto rates = [&] {
    std::vector<double> values;
    for (const int64_t step : {1, 10, 55, 90, 100})
      values.push_back(learning_rate(config, step, 100));
    return values;
  };
  const auto near = [](const std::vector<double>& values) {
    return testing::Pointwise(testing::DoubleNear(1e-4), values);
  };
  EXPECT_THAT(rates(), near({0.1, 1, 0.6, 0.2241, 0.2}));
  config.schedule = LrSchedule::wsd;
  EXPECT_THAT(rates(), near({0.1, 1, 1, 0.6, 0.2}));
  config.schedule = LrSchedule::constant;
  EXPECT_THAT(rates(), near({0.1, 1, 1, 1, 1}));
}

TEST(Sampler, DrawsInProportionWithinItsLimits) {
  const std::vector<float> logits{std::log(0.1F), std::log(0.6F), std::log(0.3F)};
  const auto shares = [&](const SamplingOptions& options) {
    std::vector<double> counts(3);
    for (int64_t i = 0; i < 4000; ++i) counts[sample_token(logits, options, i)] += 1.0 / 4000;
    return counts;
  };
  const auto near = [](const std::vector<double>& values) {
    return testing::Pointwise(testing::DoubleNear(0.025), values);
  };
  EXPECT_THAT(shares({}), near({0.1, 0.6, 0.3}));
  EXPECT_THAT(shares({.temperature = 0}), near({0, 1, 0}));
  EXPECT_THAT(shares({.temperature = 0.5}), near({1 / 46.0, 36 / 46.0, 9 / 46.0}));
  EXPECT_THAT(shares({.top_k = 2}), near({0, 2 / 3.0, 1 / 3.0}));
  EXPECT_THAT(shares({.top_p = 0.7}), near({0, 2 / 3.0, 1 / 3.0}));
}

}  // namespace
}  // namespace conclave
