#pragma once

#include "core/kernels/adamw_spec.h"
#include "core/kernels/tensor.h"

namespace conclave {

// Flat tensors of one length. All are fp32 but `value`, which is `master` itself or its bf16 copy.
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

  // An fp64 scalar on the gradient's device.
  [[nodiscard]] virtual Tensor squared_norm(const Tensor& grad) const = 0;

  // Clips, updates, refreshes `value` and zeroes `grad`. If `norm`, an fp32 scalar, is not finite
  // it only zeroes `grad`. `step` holds an AdamWStep.
  virtual void update(const AdamWShard& shard, const AdamWSpec& spec, const Tensor& step,
                      const Tensor& norm) const = 0;
};

}  // namespace conclave
