#pragma once

#include "core/config.h"
#include "core/model/layers/mlp_spec.h"

namespace conclave {

// The shape of a Mixture-of-Experts layer. MoeLayer computes it.
struct MoeSpec : MoeConfig {
  int64_t width;  // D
  double norm_eps = 0;

  // The rows of the router's weight: a score for each expert, then any noise scales.
  [[nodiscard]] int64_t router_width() const { return num_experts * (use_noisy_top_k ? 2 : 1); }
  // Of the rows that are sent to the routed experts.
  [[nodiscard]] int64_t routed_width() const { return latent_dim > 0 ? latent_dim : width; }
  [[nodiscard]] bool has_shared_norms() const { return branch_norms && shared_experts > 0; }
  // Whether the backward pass needs the sum of the routed experts' outputs.
  [[nodiscard]] bool saves_routed_sum() const { return latent_dim > 0 || branch_norms; }
  [[nodiscard]] MlpSpec expert() const {
    return {routed_width(), expert_dim, activation, expert_bias};
  }
  // All shared experts, as one wide expert.
  [[nodiscard]] MlpSpec shared() const { return {width, shared_width(), activation, expert_bias}; }
  [[nodiscard]] bool keeps_load_shares() const {
    return balance_counts == BalanceCounts::previous_step;
  }

  void declare(const Declarer& add) const;
  [[nodiscard]] LayerCost cost_per_token(bool on_gpu) const;
};

}  // namespace conclave
