#pragma once

#include "core/kernels/support/gradients.h"
#include "core/model/objectives/objective.h"

namespace conclave {

// Direct preference optimisation. Documents come in pairs, the chosen one first. With r the sum of
// log π − log π_ref over a document's targets, the loss is the mean over the step's pairs of
//   −log σ(β·(r_chosen − r_rejected))
class DpoObjective final : public Objective {
 public:
  explicit DpoObjective(const Config& config) : beta_(config.dpo.beta) {}

  [[nodiscard]] std::vector<std::string> metric_names() const override {
    return {"loss", "reward_margin", "reward_accuracy"};
  }
  [[nodiscard]] int64_t terms_in(const TokenCounts& step) const override {
    return step.documents / 2;
  }
  [[nodiscard]] bool has_noise() const override { return false; }

  // Sums of whole units do not depend on their order.
  [[nodiscard]] Weighting weigh(const Batch& batch,
                                c10::function_ref<Tensor()> log_probs) const override {
    const Tensor documents = batch.target_documents();
    const Tensor pair_of = documents.floor_divide(2);
    const Tensor signs = documents.remainder(2).mul_(-2).add_(1);
    const Tensor ratios = in_units(log_probs(), loss_unit).sub_(batch.reference).mul_(signs);
    const int64_t pairs = std::ssize(batch.documents->lengths) / 2;
    const Tensor margins = ratios.new_zeros({pairs}).index_add_(0, pair_of, ratios).mul_(beta_);
    const Tensor slopes =
        margins.neg().sigmoid_().mul_(beta_ / static_cast<double>(terms_in(batch.step_tokens)));

    Weighting result{slopes.index_select(0, pair_of).mul_(signs).to(at::kFloat)};
    for (const Tensor& of_pairs : {losses_of(margins), margins, margins.gt(0)})
      result.metrics.emplace_back(ratios.new_zeros(ratios.sizes()))
          .narrow(0, 0, pairs)
          .copy_(of_pairs);
    return result;
  }

  static Tensor losses_of(const Tensor& margins) {
    return margins.abs().neg_().exp_().log1p_().sub_(margins.clamp_max(0));
  }

 private:
  double beta_;
};

}  // namespace conclave
