#pragma once

// Helpers for both kinds of gradient buffer, fp32 and exact (exact_sum.h). They use only LibTorch's
// operations, so they run on any device.

#include <functional>

#include "core/kernels/support/exact_sum.h"
#include "core/kernels/tensor.h"

namespace conclave {

inline bool is_exact(const Tensor& grad) {
  return grad.defined() && grad.scalar_type() == at::kDouble;
}

// Returns `values` in fp64, rounded to multiples of `unit`.
Tensor in_units(const Tensor& values, double unit);

// Adds one contribution to `grad`. `add` must add it to the fp32 tensor that it is passed: `grad`
// itself, or for an exact `grad` a zeroed temporary that is then rounded and added.
void add_to_gradient(const Tensor& grad, const std::function<void(const Tensor&)>& add);

// Rounds an exact gradient to fp32 and sums its squares. Returns one partial sum per entry of
// `square_units`.
Tensor exact_squares(const Tensor& grad);

}  // namespace conclave
