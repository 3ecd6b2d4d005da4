#pragma once

// The scorings that turn each expert's score into its affinity by itself: all but softmax.
// The router's forward and backward kernels, for the CPU and the GPU, are written in these terms.

#include <cmath>

#include "core/router_config.h"
#include "core/util/portable.h"

namespace conclave::warp {

CONCLAVE_PORTABLE float logistic(float x) { return 1 / (1 + expf(-x)); }

CONCLAVE_PORTABLE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

// An affinity is positive, and grows with the score.
struct Affinity {
  float value;
  float log;        // log(value), which must stay finite where the value underflows
  float log_slope;  // the derivative of `log` by the score
};

// It is inlined, so each caller computes only the field that it reads.
CONCLAVE_PORTABLE Affinity affinity_of(float score, [[maybe_unused]] const RouterConfig& config) {
  return {logistic(score), fminf(score, 0) - log1pf(expf(-fabsf(score))), logistic(-score)};
}

}  // namespace conclave::warp
