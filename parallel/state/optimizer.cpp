#include "parallel/state/optimizer.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include "core/optim/adamw_state.h"
#include "core/optim/lr_schedule.h"

namespace conclave {
namespace {

class AdamW final : public Optimizer {
 public:
  AdamW(const Config& config, const Runtime& runtime)
      : config_(config.optimizer),
        total_steps_(config.train.steps),
        device_(runtime.device),
        kernel_(runtime.kernels.adamw),
        step_(at::empty({sizeof(AdamWStep) / sizeof(float)},
                        at::device(device_.location()).dtype(at::kFloat))) {}

  [[nodiscard]] std::span<const char* const> state_prefixes(ParameterKind /*kind*/) const override {
    return adamw_state_prefixes;
  }

  void begin_step(int64_t step) override {
    const auto t = static_cast<double>(step);
    const auto lr = static_cast<float>(learning_rate(config_, step, total_steps_));
    const auto first_correction = static_cast<float>(1 / (1 - std::pow(config_.beta1, t)));
    const auto second_correction =
        static_cast<float>(1 / std::sqrt(1 - std::pow(config_.beta2, t)));
    device_.upload(at::tensor({lr, first_correction, second_correction}, at::kFloat), step_);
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
    kernel_->update({shard.value, shard.grad, shard.master, shard.state[0], shard.state[1]}, spec,
                    step_, norm);
  }

 private:
  OptimizerConfig config_;
  int64_t total_steps_;
  const Device& device_;
  std::shared_ptr<const AdamWKernel> kernel_;
  Tensor step_;  // an AdamWStep
};

}  // namespace

std::unique_ptr<Optimizer> make_optimizer(const Config& config, const Runtime& runtime) {
  return std::make_unique<AdamW>(config, runtime);
}

}  // namespace conclave
