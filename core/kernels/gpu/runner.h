#pragma once

// This folder builds the GPU kernels from warp kernels, tiled products and library GEMMs. All that
// needs CUDA's headers is behind `Runner`, so the rest compiles in every build.

#include <functional>

#include "core/kernels/tensor.h"
#include "core/kernels/tile/product.h"
#include "core/kernels/warp/kernel.h"

namespace conclave::gpu {

class Runner {
 public:
  virtual ~Runner() = default;

  // Calls the kernel for each warp index in [0, warps), in any order.
  virtual void run(const warp::Kernel& kernel, int64_t warps) const = 0;

  // Runs one of our products on CUTLASS, as a single launch.
  virtual void run(const tile::Product& product) const = 0;

  // out = left·right, or out += left·right if `add`. The operands have the same type, and each is
  // row-major or column-major. `out` is row-major, in that type or fp32. Accumulation is in fp32.
  virtual void multiply(const Tensor& left, const Tensor& right, const Tensor& out,
                        bool add) const = 0;

  // at::_grouped_mm, which only has_grouped_product() makes a single launch for bf16.
  [[nodiscard]] virtual Tensor grouped_product(const Tensor& left, const Tensor& right,
                                               const Tensor& ends) const = 0;
  [[nodiscard]] virtual bool has_grouped_product() const = 0;

  // An uninitialised tensor for a tiled product to write. A trial surrounds it with guard values.
  [[nodiscard]] virtual Tensor new_output(const Tensor& neighbour, at::IntArrayRef shape,
                                          at::ScalarType type) const {
    return allocate(neighbour, shape, type);
  }

  // The time that the GPU takes for what `work` queues. It waits for the GPU.
  [[nodiscard]] virtual double seconds_for(const std::function<void()>& work) const = 0;
};

using SharedRunner = std::shared_ptr<const Runner>;

// Views an fp32 or bf16 tensor as a warp::Array, which is null if the tensor is undefined.
inline warp::Array array(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {tensor.data_ptr(), tensor.scalar_type() == at::kBFloat16};
}

inline warp::Gradient gradient_of(const Tensor& grad) {
  return {grad.data_ptr(), grad.scalar_type() == at::kDouble};
}

inline tile::Bf16* bf16(const Tensor& tensor) {
  return reinterpret_cast<tile::Bf16*>(pointer<at::BFloat16>(tensor));
}

}  // namespace conclave::gpu
