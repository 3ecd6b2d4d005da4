#pragma once

#include "core/kernels/ops/adamw_spec.h"
#include "core/kernels/tensor.h"

namespace conclave {

// The optimizer's tensors for one shard: all flat, and of the same length. They are fp32, except
// that `value` is either `master` itself or a bf16 copy of it, and `grad` may be an exact sum
// (exact_sum.h).
struct AdamWShard {
  Tensor value;
  Tensor grad;
  Tensor master;
  Tensor first_moment;
  Tensor second_moment;
};

class AdamWKernel {
 public:
  virtual ~AdamWKernel() = default;

  // Returns the sum of the squares of `grad`, in fp64 on its device. The result is a scalar, or for
  // an exact gradient a vector of partial sums, one per entry of `square_units`.
  [[nodiscard]] virtual Tensor squared_norm(const Tensor& grad) const = 0;

  // Clips the gradient by `norm` (an fp32 scalar), applies AdamW, refreshes `value` and zeroes
  // `grad`. If `norm` is not finite, it only zeroes `grad`. `step` holds an AdamWStep.
  virtual void update(const AdamWShard& shard, const AdamWSpec& spec, const Tensor& step,
                      const Tensor& norm) const = 0;
};

}  // namespace conclave
