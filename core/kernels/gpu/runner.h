#pragma once

// This folder builds the GPU kernels from warp kernels and LibTorch's GEMMs. Everything that needs
// CUDA's headers is behind `Runner`, so the rest compiles in every build.

#include "core/kernels/tensor.h"
#include "core/kernels/warp/kernel.h"

namespace conclave::gpu {

class Runner {
 public:
  virtual ~Runner() = default;

  // Calls the kernel for each warp index in [0, warps), in any order.
  virtual void run(const warp::Kernel& kernel, int64_t warps) const = 0;

  // out = left·right, or out += left·right if `add`. The operands have the same type, and each is
  // row-major or column-major. `out` is row-major, in that type or fp32. Accumulation is in fp32.
  virtual void multiply(const Tensor& left, const Tensor& right, const Tensor& out,
                        bool add) const = 0;

  // Whether at::_grouped_mm on bf16 is a single kernel launch on this GPU.
  [[nodiscard]] virtual bool has_grouped_product() const = 0;
};

using SharedRunner = std::shared_ptr<const Runner>;

// Views an fp32 or bf16 tensor as a warp::Array, which is null if the tensor is undefined.
inline warp::Array array(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {tensor.data_ptr(), tensor.scalar_type() == at::kBFloat16};
}

}  // namespace conclave::gpu
