#pragma once

#include "core/kernels/support/exact_sum.h"
#include "core/kernels/tensor.h"

namespace conclave {

// Whether a gradient buffer is an exact sum, and not fp32.
inline bool is_exact(const Tensor& grad) {
  return grad.defined() && grad.scalar_type() == at::kDouble;
}

// Returns the values in fp64, rounded to multiples of `unit`.
inline Tensor in_units(const Tensor& values, double unit) {
  return values.to(at::kDouble).add(rounder(unit)).sub_(rounder(unit));
}

}  // namespace conclave
