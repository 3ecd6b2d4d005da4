#pragma once

#include "core/options.h"
#include "core/util/random.h"

namespace conclave {

struct RouterSpec {
  int64_t experts;
  int64_t top_k;
  bool normalize;
  BalanceLoss balance_loss;
  bool has_noise_logits;  // the logits are [N, 2E]: clean scores, then noise scales before softplus
  RandomSite noise;       // no noise is drawn without a step key
  float balance_weight;   // factors of the two losses in the objective, for the backward pass
  float z_weight;
  Scoring scoring = Scoring::softmax;
  int64_t groups = 1;
  int64_t top_groups = 1;
  // Each [E] on the device, or null.
  const float* selection_bias = nullptr;
  const float* load_shares = nullptr;  // for the switch loss, in place of the micro-batch's own

  // Whether something other than the scores' order decides who wins.
  [[nodiscard]] CONCLAVE_PORTABLE bool is_steered() const {
    return selection_bias || top_groups < groups;
  }
};

constexpr float min_noise_scale = 0.01F;
constexpr float least_gate_sum = 1e-20F;  // a bias can make winners of experts with no affinity
constexpr float variation_eps = 1e-10F;

}  // namespace conclave
