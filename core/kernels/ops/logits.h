#pragma once

#include "core/kernels/ops/sampling_options.h"
#include "core/kernels/tensor.h"

namespace conclave {

// S tokens that are to be drawn. Both tensors are on the device.
struct DrawRequest {
  Tensor rows;      // [S] int64: of the logits
  Tensor uniforms;  // [S] fp32, in [0, 1)
  int64_t choices;  // only tokens below this are drawn
  SamplingOptions options;
  at::ScalarType compute_type;
};

// What needs whole rows of fp32 logits: sampling, and the divergence from a teacher. The defaults
// are plain ATen, with a number of launches that does not depend on the rows.
class LogitsKernel {
 public:
  virtual ~LogitsKernel() = default;

  // [N, V] fp32. The arguments are HeadKernel's.
  [[nodiscard]] virtual Tensor project(const Tensor& x, const Weight& weight, float cap) const;

  // [S, 2] fp32: each token, and its log-probability at temperature 1. The tokens that top-k and
  // top-p leave are ranked, with ties in order of id, and the first at which their share passes the
  // uniform number is drawn. The token is -1 if a logit is not finite.
  [[nodiscard]] virtual Tensor draw(const Tensor& logits, const DrawRequest& request) const;

  // [N, 5] fp32, for two models' logits a and b on some of the vocabulary:
  //   max(a), Σ exp(a − max(a)), max(b), Σ exp(b − max(b)), Σ exp(a − max(a))·(a − b)
  [[nodiscard]] virtual Tensor compare(const Tensor& a, const Tensor& b) const;

  // Replaces the student's logits s by the gradient of w·KL before the cap, where t are the
  // teacher's. `terms`, [N, 4] fp32, has the log-sum-exp of s and of t, the mean m of s − t, and w.
  //   reverse  w·softmax(s)·(s − t − m)
  //   forward  w·(softmax(s) − softmax(t))
  virtual void differentiate(const Tensor& student, const Tensor& teacher, const Tensor& terms,
                             bool is_reverse, float cap) const;

 protected:
  // x·Wᵀ in fp32.
  [[nodiscard]] virtual Tensor multiply(const Tensor& x, const Weight& weight) const;
};

}  // namespace conclave
