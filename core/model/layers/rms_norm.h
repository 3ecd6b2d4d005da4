#pragma once

#include "core/model/layers/layer.h"

namespace conclave {

// An RMSNorm's weight, and the norm kernel on it.
class RmsNorm {
 public:
  // If it does not `exist`, only `exists` and `weight` may be called.
  RmsNorm(const LayerContext& context, const std::string& name, double eps, bool exists = true);
  // One with no weight, on runs of `size` elements.
  RmsNorm(const LayerContext& context, int64_t size, double eps);

  [[nodiscard]] bool exists() const { return weight_->defined(); }
  // As it multiplies, with any 1 added.
  [[nodiscard]] Weight weight() const;

  // On the residual stream, as NormKernel describes them. With a `divisor` of the output, the
  // caller must divide that output's gradient too.
  [[nodiscard]] NormOutput forward(const ResidualStream& stream, double divisor = 1) const;
  Tensor backward(const Tensor& d_output, const NormOutput& normed, const Tensor& d_residual) const;

  // On each run of the weight's size in the rows of `x`, which may be a view. The results have its
  // shape.
  [[nodiscard]] Tensor of(const Tensor& x) const;
  [[nodiscard]] Tensor gradient_of(const Tensor& x, const Tensor& d_output) const;

 private:
  // `block` is in rows.
  Tensor backward_in_blocks(const Tensor& d_output, const NormOutput& normed,
                            const Tensor& d_residual, int64_t block) const;
  [[nodiscard]] Tensor in_runs(const Tensor& x) const;

  const Kernels& kernels_;
  std::shared_ptr<const Weight> ones_;
  const Weight* weight_;
  bool is_zero_centered_ = false;
  float eps_;
};

}  // namespace conclave
