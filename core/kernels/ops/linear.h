#pragma once

#include "core/kernels/tensor.h"

namespace conclave {

// y = x·Wᵀ + bias, for x [N, in] and W [out, in]. It is computed in the type of W, which y also
// has. The bias is fp32 and optional.
class LinearKernel {
 public:
  virtual ~LinearKernel() = default;

  [[nodiscard]] virtual Tensor forward(const Tensor& x, const Tensor& weight,
                                       const Tensor& bias) const = 0;

  // Adds to `d_x`, or creates it in the type of x if it is undefined.
  virtual void backward(const Tensor& d_y, const Tensor& x, const Weight& weight,
                        const Weight& bias, Tensor& d_x) const = 0;
};

}  // namespace conclave
