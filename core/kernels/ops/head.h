#pragma once

#include "core/kernels/tensor.h"

namespace conclave {

struct HeadResult {
  Tensor losses;  // [N] fp32, in nats
  Tensor d_x;     // [N, D]
};

// The output projection, x [N, D] by weight [V, D], with its cross-entropy against int32 targets.
// Forward and backward are one call, so that the logits can live a chunk at a time.
class HeadKernel {
 public:
  virtual ~HeadKernel() = default;

  // With a `scale`, an fp32 scalar on the device, it also differentiates `scale` times the sum of
  // the losses: it returns d_x, and adds to weight.grad. Without one it only returns the losses.
  [[nodiscard]] virtual HeadResult run(const Tensor& x, const Weight& weight, const Tensor& targets,
                                       const Tensor& scale) const = 0;
};

}  // namespace conclave
