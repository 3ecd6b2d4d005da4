#pragma once

#include "core/kernels/tensor.h"

namespace conclave {

// y = x · sigmoid(logits), element by element. All tensors have one shape, in the compute type.
class GateKernel {
 public:
  virtual ~GateKernel() = default;

  [[nodiscard]] virtual Tensor forward(const Tensor& x, const Tensor& logits) const = 0;

  // Turns `d_y` into the gradient of x, and returns that of the logits.
  [[nodiscard]] virtual Tensor backward(const Tensor& d_y, const Tensor& x,
                                        const Tensor& logits) const = 0;
};

}  // namespace conclave
