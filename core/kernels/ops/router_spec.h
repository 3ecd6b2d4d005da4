#pragma once

#include "core/router_config.h"
#include "core/util/random.h"

namespace conclave {

// The router's settings, with what is particular to one layer and micro-batch.
// With `use_noisy_top_k` the logits are [N, 2E]: clean scores, then noise scales before softplus.
struct RouterSpec : RouterConfig {
  RandomSite noise;  // no noise is drawn without a step key
  // For the backward pass: the objective's derivatives by the two unweighted losses.
  float d_balance_loss = 0;
  float d_z_loss = 0;
  // Each is [E] fp32 on the device, or null if its option is off.
  const float* bias = nullptr;         // added to the affinities for the choice of experts only
  const float* load_shares = nullptr;  // for the switch loss, in place of the micro-batch's own

  int64_t all_tokens = 0;  // of the micro-batch, if the kernel is given only a share of them

  // Whether a bias or groups decide the winners, and not the order of the scores alone.
  [[nodiscard]] CONCLAVE_PORTABLE bool is_steered() const {
    return bias || top_groups < num_groups;
  }
};

constexpr float min_noise_scale = 0.01F;
constexpr float least_gate_sum = 1e-20F;  // with a bias, all the winners' affinities can be zero
constexpr float variation_eps = 1e-10F;

}  // namespace conclave
