#pragma once

#include "core/config.h"
#include "core/model/catalogue.h"
#include "core/model/layers/cost.h"

namespace conclave {

// The shape of a Mixture-of-Experts layer. MoeLayer computes it.
struct MoeSpec : MoeConfig {
  int64_t width;  // D

  // The rows of the router's weight: a score for each expert, then any noise scales.
  [[nodiscard]] int64_t router_width() const { return num_experts * (use_noisy_top_k ? 2 : 1); }
  // The rows of one expert's first projection, which for SwiGLU includes the gate projection.
  [[nodiscard]] int64_t up_width() const {
    return expert_dim * (activation == Activation::swiglu ? 2 : 1);
  }
  [[nodiscard]] bool keeps_load_shares() const {
    return balance_counts == BalanceCounts::previous_step;
  }

  void declare(const Declarer& add) const;
  [[nodiscard]] LayerCost cost_per_token(bool on_gpu) const;
};

}  // namespace conclave
