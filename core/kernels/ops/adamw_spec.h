#pragma once

#include <cmath>

#include "core/kernels/ops/compact_state.h"

namespace conclave {

// The AdamW hyperparameters that are constant during a run.
struct AdamWSpec {
  float beta1;
  float beta2;
  float one_minus_beta1;  // computed in fp64, since 1 - 0.999f has a relative error of 1e-5
  float one_minus_beta2;
  float eps;
  float weight_decay;
  float clip_norm;  // 0: no clipping
};

// The AdamW values that change every step. They are kept in device memory.
struct AdamWStep {
  float lr;
  float first_correction;   // 1 / (1 - beta1^t)
  float second_correction;  // 1 / sqrt(1 - beta2^t)
  uint32_t rounding_key;
};

// Which elements a shard holds, for the stochastic rounding of bf16 moments.
struct RoundingSite {
  uint32_t key = 0;          // of the parameter
  uint32_t first_index = 0;  // in the flattened global tensor, modulo 2^32
};

// The factor that scales a gradient of this norm down to at most `clip_norm`.
CONCLAVE_PORTABLE float clip_factor(float norm, float clip_norm) {
  const float factor = clip_norm / (norm + 1e-6F);
  return clip_norm > 0 && factor < 1 ? factor : 1.0F;
}

// Whether a step with this gradient norm is applied. False for infinity and NaN.
CONCLAVE_PORTABLE bool is_usable(float norm) { return norm < INFINITY; }

}  // namespace conclave
