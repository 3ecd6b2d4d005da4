#pragma once

// This folder builds the GPU's kernels from warp kernels and LibTorch's products. All that needs
// CUDA's headers is behind `Runner`, so every build compiles the rest.

#include "core/kernels/tensor.h"
#include "core/kernels/warp/kernel.h"

namespace conclave::gpu {

class Runner {
 public:
  virtual ~Runner() = default;

  // Calls the kernel for each warp index in [0, warps), in any order.
  virtual void run(const warp::Kernel& kernel, int64_t warps) const = 0;

  // out = left·right, plus `out` if `add`. The operands have one type, and a stride of 1 in either
  // dimension. `out` has that type or fp32, and rows with a stride of 1. Sums are taken in fp32.
  virtual void multiply(const Tensor& left, const Tensor& right, const Tensor& out,
                        bool add) const = 0;

  // Whether at::_grouped_mm is a single launch here, for bf16.
  [[nodiscard]] virtual bool has_grouped_product() const = 0;
};

using SharedRunner = std::shared_ptr<const Runner>;

// An absent array if the tensor is undefined.
inline warp::Array array(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {tensor.data_ptr(), tensor.scalar_type() == at::kBFloat16};
}

}  // namespace conclave::gpu
