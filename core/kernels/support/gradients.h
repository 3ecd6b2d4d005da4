#pragma once

// Both kinds of gradient buffer, fp32 and exact, through LibTorch's operations on any device.

#include <functional>

#include "core/kernels/support/exact_sum.h"
#include "core/kernels/tensor.h"

namespace conclave {

inline bool is_exact(const Tensor& grad) {
  return grad.defined() && grad.scalar_type() == at::kDouble;
}

// In fp64, rounded to multiples of `unit`.
Tensor in_units(const Tensor& values, double unit);

// `add` adds one contribution to the fp32 tensor that it is given, and that ends up in `grad`.
void add_to_gradient(const Tensor& grad, const std::function<void(const Tensor&)>& add);

// The sum of the squares of an exact gradient's fp32 values, as one sum for each of `square_units`.
Tensor exact_squares(const Tensor& grad);

}  // namespace conclave
