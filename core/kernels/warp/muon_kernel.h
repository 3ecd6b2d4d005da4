#pragma once

#include "core/kernels/ops/muon.h"
#include "core/kernels/support/gradients.h"
#include "core/kernels/warp/muon.h"

namespace conclave::warp {

// Muon's two elementwise passes, for the CPU and the GPU. They differ in how they run the warps.
class MuonPasses : public MuonKernel {
 public:
  void advance(const MuonShard& shard, float clip_norm, const Tensor& step,
               const Tensor& norm) const final {
    const int64_t size = shard.grad.numel();
    run(MuonAdvance{.size = size,
                    .clip_norm = clip_norm,
                    .step = static_cast<const AdamWStep*>(step.data_ptr()),
                    .norm = pointer<float>(norm),
                    .grad = {shard.grad.data_ptr(), is_exact(shard.grad)},
                    .momentum = array_of(shard.momentum),
                    .direction = array_of(shard.direction),
                    .has_bf16_momentum = shard.momentum.scalar_type() == at::kBFloat16,
                    .site = shard.site},
        ceil_div(size, muon_span));
  }

  void apply(const MuonShard& shard, float weight_decay, const Tensor& step,
             const Tensor& norm) const final {
    const int64_t size = shard.value.numel();
    run(MuonApply{.size = size,
                  .weight_decay = weight_decay,
                  .step = static_cast<const AdamWStep*>(step.data_ptr()),
                  .norm = pointer<float>(norm),
                  .direction = array_of(shard.direction),
                  .value = array_of(shard.value),
                  .low_bits = {reinterpret_cast<uint16_t*>(pointer<int16_t>(shard.low_bits))}},
        ceil_div(size, muon_span));
  }

 private:
  static Array array_of(const Tensor& tensor) {
    return {tensor.data_ptr(), tensor.scalar_type() == at::kBFloat16};
  }

  virtual void run(const MuonAdvance& kernel, int64_t warps) const = 0;
  virtual void run(const MuonApply& kernel, int64_t warps) const = 0;
};

}  // namespace conclave::warp
