#pragma once

#include "core/kernels/tensor.h"
#include "core/util/random.h"

namespace conclave {

// The residual stream between two layers. Its value is `residual + dropout(branch)`; the addition
// is left to the next norm, which passes over the data anyway.
struct ResidualStream {
  Tensor residual;  // [N, D] fp32; undefined before the first layer
  Tensor branch;    // [N, D] compute type
  Dropout dropout;
};

struct Normed {
  Tensor residual;  // [N, D] fp32: the stream's value
  Tensor output;    // [N, D] compute type: its RMSNorm
  Dropout dropout;
};

class NormKernel {
 public:
  virtual ~NormKernel() = default;

  [[nodiscard]] virtual Normed forward(const ResidualStream& stream, const Tensor& gamma,
                                       float eps) const = 0;

  // Adds this norm's share to `d_residual` [N, D] fp32, and returns the branch's gradient.
  [[nodiscard]] virtual Tensor backward(const Tensor& d_output, const Normed& normed,
                                        const Weight& gamma, float eps,
                                        const Tensor& d_residual) const = 0;
};

}  // namespace conclave
