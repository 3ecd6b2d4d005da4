#include "parallel/state/optimizer.h"

#include <ATen/ops/empty.h>

#include <cstring>

#include "core/optim/adamw_state.h"
#include "core/optim/lr_schedule.h"
#include "core/util/random.h"

namespace conclave {
namespace {

class AdamW final : public Optimizer {
 public:
  AdamW(const Config& config, const Runtime& runtime)
      : config_(config.optimizer),
        total_steps_(config.train.steps),
        rounding_key_(random_key(config.seed, RandomUse::rounding)),
        device_(runtime.device),
        kernel_(runtime.kernels.adamw),
        step_(at::empty({sizeof(AdamWStep) / sizeof(float)},
                        at::device(device_.location()).dtype(at::kFloat))) {}

  [[nodiscard]] std::span<const char* const> state_prefixes(ParameterKind /*kind*/) const override {
    return adamw_state_prefixes;
  }

  // Routers and vectors are too few to matter.
  [[nodiscard]] at::ScalarType state_type(ParameterKind kind) const override {
    const bool is_large = kind == ParameterKind::matrix || kind == ParameterKind::expert;
    return is_large && config_.state_precision == StatePrecision::bf16 ? at::kBFloat16 : at::kFloat;
  }

  void begin_step(int64_t step) override {
    const auto t = static_cast<double>(step);
    const AdamWStep now{
        .lr = static_cast<float>(learning_rate(config_, step, total_steps_)),
        .first_correction = static_cast<float>(1 / (1 - std::pow(config_.beta1, t))),
        .second_correction = static_cast<float>(1 / std::sqrt(1 - std::pow(config_.beta2, t))),
        .rounding_key = static_cast<uint32_t>(random_bits(rounding_key_, step))};
    const Tensor host = at::empty(step_.sizes(), at::kFloat);
    std::memcpy(host.data_ptr(), &now, sizeof now);
    device_.upload(host, step_);
  }

  void update(const Shard& shard, const Tensor& norm) const override {
    const bool decays = shard.bucket.kind != ParameterKind::vector;
    const AdamWSpec spec{.beta1 = static_cast<float>(config_.beta1),
                         .beta2 = static_cast<float>(config_.beta2),
                         .one_minus_beta1 = static_cast<float>(1 - config_.beta1),
                         .one_minus_beta2 = static_cast<float>(1 - config_.beta2),
                         .eps = static_cast<float>(config_.eps),
                         .weight_decay = decays ? static_cast<float>(config_.weight_decay) : 0,
                         .clip_norm = static_cast<float>(config_.clip_norm)};
    const auto update_range = [&](int64_t offset, int64_t size, RoundingSite site) {
      const auto part = [&](const Tensor& all) {
        return all.defined() ? all.narrow(0, offset, size) : all;
      };
      kernel_->update({part(shard.value), part(shard.grad), part(shard.low_bits),
                       part(shard.state[0]), part(shard.state[1]), site},
                      spec, step_, norm);
    };
    if (shard.state[0].scalar_type() == at::kFloat) return update_range(0, shard.grad.numel(), {});
    // An element is rounded by its place in its parameter, and so alike on any layout.
    for (const Segment& segment : shard.segments) {
      update_range(segment.offset, segment.size,
                   {static_cast<uint32_t>(hash_text(0, segment.name)),
                    static_cast<uint32_t>(segment.start)});
    }
  }

 private:
  OptimizerConfig config_;
  int64_t total_steps_;
  uint64_t rounding_key_;
  const Device& device_;
  std::shared_ptr<const AdamWKernel> kernel_;
  Tensor step_;  // an AdamWStep
};

}  // namespace

std::unique_ptr<Optimizer> make_optimizer(const Config& config, const Runtime& runtime) {
  return std::make_unique<AdamW>(config, runtime);
}

}  // namespace conclave
