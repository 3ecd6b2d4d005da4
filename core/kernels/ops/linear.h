#pragma once

#include "core/kernels/tensor.h"

namespace conclave {

// y = x·Wᵀ + bias, for x [N, in] and W [out, in]. The product is computed in the type of W, or
// of x if W is quantised, and y has that type. The bias is fp32 and optional.
class LinearKernel {
 public:
  virtual ~LinearKernel() = default;

  [[nodiscard]] virtual Tensor forward(const Tensor& x, const Weight& weight,
                                       const Weight& bias) const = 0;

  // Adds to the gradients of the weight and bias, and to `d_x`. An undefined `d_x` is created in
  // the type of x.
  virtual void backward(const Tensor& d_y, const Tensor& x, const Weight& weight,
                        const Weight& bias, Tensor& d_x) const = 0;

  // out += left·right. The operands are in the compute type, and may be transposed slices. `out` is
  // a slice in that type, or whole rows of a gradient buffer.
  virtual void add_product(const Tensor& left, const Tensor& right, const Tensor& out) const = 0;
};

}  // namespace conclave
