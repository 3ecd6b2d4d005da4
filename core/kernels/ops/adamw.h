#pragma once

#include "core/kernels/ops/adamw_spec.h"
#include "core/kernels/tensor.h"

namespace conclave {

// Flat tensors of one length. All are fp32 but `value`, which is `master` itself or its bf16 copy,
// and `grad`, which may be an exact sum.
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

  // In fp64 on the gradient's device: a scalar, or for an exact gradient one for each of
  // `square_units`, which add up to it.
  [[nodiscard]] virtual Tensor squared_norm(const Tensor& grad) const = 0;

  // Clips, updates, refreshes `value` and zeroes `grad`. If `norm`, an fp32 scalar, is not finite
  // it only zeroes `grad`. `step` holds an AdamWStep.
  virtual void update(const AdamWShard& shard, const AdamWSpec& spec, const Tensor& step,
                      const Tensor& norm) const = 0;
};

}  // namespace conclave
