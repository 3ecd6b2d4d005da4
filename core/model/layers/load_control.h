#pragma once

// The ways to even out the experts' load that need no gradient. None of them waits for the device.

#include "core/kernels/ops/router.h"
#include "core/model/parameters.h"

namespace conclave {

// What one layer's router keeps from step to step. Either part, [E] fp32, may be undefined.
struct RouterState {
  RouterState(const Parameters& parameters, int64_t layer);

  [[nodiscard]] bool exists() const { return selection_bias.defined() || load_shares.defined(); }

  // `counts` [E] is a whole step's, over all ranks. Nothing changes unless the scalar `applies`.
  void update(const Tensor& counts, double bias_rate, const Tensor& applies) const;

  Tensor selection_bias;
  Tensor load_shares;
};

// The routing's experts, with -1 for each choice past its expert's capacity. Earlier tokens come
// first, so that no token's fate depends on a later one.
Tensor drop_past_capacity(const Routing& routing, double capacity_factor);

}  // namespace conclave
