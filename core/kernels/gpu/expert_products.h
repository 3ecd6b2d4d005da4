#pragma once

// Products of rows, sorted by expert, with each one's expert. They are one launch of LibTorch's
// grouped product where that works, and otherwise one cuBLAS product for each expert.

#include "core/kernels/gpu/runner.h"
#include "core/kernels/ops/experts.h"

namespace conclave::gpu {

// Where each expert's rows are. All are [E] int32.
struct Groups {
  Tensor ends;  // one past each expert's last row; on the host unless the products are grouped
  // For grouped weight gradients, as warp::PackGroups leaves them. Rows then have E spare ones.
  Tensor packed_ends;
  Tensor packed_places;
};

class ExpertProducts {
 public:
  explicit ExpertProducts(SharedRunner runner) : runner_(std::move(runner)) {}

  // HostWait::none means grouped. The first call that could say so tries the grouped product out.
  [[nodiscard]] HostWait host_wait(const ExpertWeights& weights, int64_t assignments);

  // [rows, in] by [E, in, out]. Spare rows of the result are unspecified.
  [[nodiscard]] Tensor multiply(const Tensor& rows, const Tensor& weights, const Groups& groups);

  // grad[e] += d_y[e's rows]ᵀ·x[e's rows].
  void add_gradient(const Tensor& d_y, const Tensor& x, const Tensor& grad, const Groups& groups);

 private:
  void try_out(const Tensor& weights);

  // Undefined if the grouped product is not to be used, or has just failed.
  Tensor grouped(const Tensor& left, const Tensor& right, const Tensor& ends);

  SharedRunner runner_;
  bool has_tried_ = false;
  bool is_usable_ = true;
};

}  // namespace conclave::gpu
