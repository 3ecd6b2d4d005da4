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
};

constexpr float min_noise_scale = 0.01F;
constexpr float variation_eps = 1e-10F;

}  // namespace conclave
