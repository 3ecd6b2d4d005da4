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

  // Differentiates `scale` times the sum of the losses, if weight.grad is defined.
  [[nodiscard]] virtual HeadResult run(const Tensor& x, const Weight& weight, const Tensor& targets,
                                       float scale) const = 0;
};

}  // namespace conclave
