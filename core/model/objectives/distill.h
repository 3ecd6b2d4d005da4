#pragma once

#include "core/model/objectives/objective.h"

namespace conclave {

// The mean over the step's targets of the KL divergence over the whole vocabulary: by default
// Σ p_student·(log p_student − log p_teacher). core/model/divergence.h computes it.
class DistillObjective final : public Objective {
 public:
  explicit DistillObjective(const Config& config) : divergence_(config.distill.divergence) {}

  [[nodiscard]] Weighting weigh(const Batch& batch,
                                c10::function_ref<Tensor()> /*log_probs*/) const override {
    return {.weights = batch.loss_scale, .divergence = divergence_};
  }

 private:
  Divergence divergence_;
};

}  // namespace conclave
