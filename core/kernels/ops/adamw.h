#pragma once

#include "core/kernels/ops/adamw_spec.h"
#include "core/kernels/tensor.h"

namespace conclave {

// The optimizer's tensors for one shard: all flat, and of the same length.
struct AdamWShard {
  Tensor value;         // the fp32 master weights, or the bf16 values that they round to
  Tensor grad;          // fp32, or an exact sum (exact_sum.h)
  Tensor low_bits;      // int16, if `value` is bf16: the rest of the master (compact_state.h)
  Tensor first_moment;  // both are fp32, or both are bf16 and rounded stochastically
  Tensor second_moment;
  RoundingSite site;
};

class AdamWKernel {
 public:
  virtual ~AdamWKernel() = default;

  // Returns the sum of the squares of `grad`, in fp64 on its device. The result is a scalar, or for
  // an exact gradient a vector of partial sums, one per entry of `square_units`.
  [[nodiscard]] virtual Tensor squared_norm(const Tensor& grad) const = 0;

  // Clips the gradient by `norm` (an fp32 scalar), applies AdamW and zeroes `grad`.
  // If `norm` is not finite, it only zeroes `grad`. `step` holds an AdamWStep.
  virtual void update(const AdamWShard& shard, const AdamWSpec& spec, const Tensor& step,
                      const Tensor& norm) const = 0;
};

}  // namespace conclave
