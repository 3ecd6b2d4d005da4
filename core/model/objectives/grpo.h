#pragma once

#include "core/model/objectives/objective.h"

namespace conclave {

// Group relative policy optimisation, with one update for each batch of completions. With A a
// completion's advantage and x = log π_ref − log π, the loss is the mean over the step's tokens of
//   ρ·(−A + kl_weight·(eˣ − x − 1))
// where ρ = π / π_old has the value 1, so it is never clipped.
class GrpoObjective final : public Objective {
 public:
  explicit GrpoObjective(const Config& config) : kl_weight_(config.grpo.kl_weight) {}

  [[nodiscard]] std::vector<std::string> metric_names() const override {
    std::vector<std::string> names{"loss"};
    if (kl_weight_ > 0) names.emplace_back("kl");
    return names;
  }
  [[nodiscard]] bool has_noise() const override { return false; }

  [[nodiscard]] Weighting weigh(const Batch& batch,
                                c10::function_ref<Tensor()> log_probs) const override {
    const Tensor& advantages = batch.advantages;
    if (kl_weight_ == 0) return {advantages.mul(batch.loss_scale), {advantages.neg()}};
    const Tensor x = batch.reference.sub(log_probs());
    const Tensor kl = x.expm1().sub_(x);
    return {x.mul(kl_weight_).add_(advantages).to(at::kFloat).mul_(batch.loss_scale),
            {kl.mul(kl_weight_).sub_(advantages), kl}};
  }

 private:
  double kl_weight_;
};

}  // namespace conclave
