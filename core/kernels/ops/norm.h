#pragma once

#include "core/kernels/tensor.h"
#include "core/util/random.h"

namespace conclave {

// The residual stream between two layers. Its value is `residual + dropout(branch)`. The addition
// is fused into the next norm, which reads the data anyway.
struct ResidualStream {
  Tensor residual;  // [N, D] fp32; undefined before the first layer
  Tensor branch;    // [N, D] compute type
  Dropout dropout;
};

// The result of the norm's forward pass. The backward pass takes it as an argument.
struct NormOutput {
  Tensor residual;  // [N, D] fp32: the input's residual + dropout(branch)
  Tensor output;    // [N, D] compute type: the RMSNorm of `residual`
  Dropout dropout;
};

// Dropout, residual addition and RMSNorm, fused.
class NormKernel {
 public:
  virtual ~NormKernel() = default;

  [[nodiscard]] virtual NormOutput forward(const ResidualStream& stream, const Tensor& gamma,
                                           float eps) const = 0;

  // Adds the gradient of the norm's input to `d_residual` [N, D] fp32, and returns the gradient of
  // the branch: that sum, passed back through the dropout.
  [[nodiscard]] virtual Tensor backward(const Tensor& d_output, const NormOutput& normed,
                                        const Weight& gamma, float eps,
                                        const Tensor& d_residual) const = 0;
};

}  // namespace conclave
