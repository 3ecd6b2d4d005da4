#pragma once

#include "core/kernels/ops/muon_spec.h"
#include "core/kernels/tensor.h"

namespace conclave {

// Muon's tensors for one shard: all flat, and of the same length. The first three are as in
// AdamWShard, but the master weights are kept without a mark (compact_state.h).
struct MuonShard {
  Tensor value;
  Tensor grad;
  Tensor low_bits;
  Tensor momentum;   // fp32, or bf16 and rounded stochastically
  Tensor direction;  // bf16
  RoundingSite site;
};

// A step is `advance`, `orthogonalise` and `apply`. `step` and `norm` are as for AdamWKernel, and
// if `norm` is not finite, the weights and the momentum stay as they are.
class MuonKernel {
 public:
  virtual ~MuonKernel() = default;

  // Clips the gradient, adds it to the momentum and zeroes it. `direction` gets Nesterov's update.
  virtual void advance(const MuonShard& shard, float clip_norm, const Tensor& step,
                       const Tensor& norm) const = 0;

  // Replaces each matrix with its nearly orthogonal factor, times muon_scale. A stack is bf16
  // [count, rows, columns], with any stride between its matrices.
  virtual void orthogonalise(const std::vector<Tensor>& stacks) const = 0;

  // Decays the weights, and subtracts lr · direction.
  virtual void apply(const MuonShard& shard, float weight_decay, const Tensor& step,
                     const Tensor& norm) const = 0;
};

}  // namespace conclave
