#pragma once

// GEMMs between rows that are sorted by expert and each row's expert weights. They run as one
// LibTorch grouped GEMM where that works, and otherwise as one cuBLAS GEMM per expert. Quantised
// experts take the second way, and only those that have rows are decoded, one after another.

#include "core/kernels/gpu/runner.h"
#include "core/kernels/ops/experts.h"

namespace conclave::gpu {

// The range of sorted rows that belongs to each expert. Each tensor is [E] int32.
struct Groups {
  Tensor ends;  // one past each expert's last row; on the host unless the grouped GEMM is used
  // The groups for the weight gradient's grouped GEMM, as warp::PackGroups writes them. When these
  // are defined, the sorted rows are followed by E padding rows.
  Tensor packed_ends;
  Tensor packed_indices;
};

class ExpertProducts {
 public:
  explicit ExpertProducts(SharedRunner runner) : runner_(std::move(runner)) {}

  // Returns HostWait::none if the grouped GEMM will be used. The first call whose weights suit that
  // GEMM tests it.
  [[nodiscard]] HostWait host_wait(const ExpertWeights& weights, int64_t assignments);

  // x·Wᵀ and d_y·W, where each row has its own expert's matrix in W, [E, out, in]. The result's
  // padding rows are unspecified.
  [[nodiscard]] Tensor forward(const Tensor& x, const Weight& weights, const Groups& groups);
  [[nodiscard]] Tensor backward(const Tensor& d_y, const Weight& weights, const Groups& groups);

  // grad[e] += d_y[e's rows]ᵀ·x[e's rows].
  void add_gradient(const Tensor& d_y, const Tensor& x, const Tensor& grad, const Groups& groups);

 private:
  void try_out(const Tensor& weights);

  // Returns an undefined tensor if the grouped GEMM is not in use, or fails in this call.
  Tensor grouped(const Tensor& left, const Tensor& right, const Tensor& ends);

  SharedRunner runner_;
  bool has_tried_ = false;
  bool is_usable_ = true;
};

}  // namespace conclave::gpu
