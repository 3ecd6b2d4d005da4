#pragma once

#include "core/kernels/tensor.h"

namespace conclave {

struct HeadResult {
  Tensor losses;  // [N] fp32, in nats
  Tensor d_x;     // [N, D]
};

// The elements between two targets' scales: 0 if they share one.
inline int64_t stride_of_scale(const Tensor& scale) {
  return scale.defined() && scale.dim() > 0 ? 1 : 0;
}

// The output projection, x [N, D] by weight [V, D], with its cross-entropy against int32 targets.
// Forward and backward are one call, so that the logits can live a chunk at a time.
class HeadKernel {
 public:
  virtual ~HeadKernel() = default;

  // With a `scale` it also differentiates Σ scale · loss: it returns d_x, and adds to weight.grad.
  // Without one it only returns the losses. It is fp32 on the device, and either a scalar or [N].
  // With a `cap` above 0, each logit z first becomes cap · tanh(z / cap).
  [[nodiscard]] virtual HeadResult run(const Tensor& x, const Weight& weight, const Tensor& targets,
                                       const Tensor& scale, float cap) const = 0;
};

}  // namespace conclave
