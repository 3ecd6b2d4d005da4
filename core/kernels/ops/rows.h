#pragma once

#include "core/kernels/tensor.h"

namespace conclave {

// N tokens on their way to P places, as S rows in order of place, then of token.
struct SendPlan {
  Tensor counts;  // [P, 2] int64: the rows for each place, and the choices of an expert there
  Tensor tokens;  // [S or more, 1]: the token in each row
  Tensor slots;   // [N, P]: the row in which each token goes to each place, or -1
};

// Moves whole rows of a matrix. Indices are int32, and sums are taken in fp32 in a fixed order.
class RowsKernel {
 public:
  virtual ~RowsKernel() = default;

  // result[i] = Σ_j rows[slots[i, j]], leaving out slots of -1. With one column it is a gather.
  [[nodiscard]] virtual Tensor collect(const Tensor& rows, const Tensor& slots) const = 0;

  // target[indices[i]] += rows[i], for a gradient buffer as the target.
  virtual void scatter_add(const Tensor& rows, const Tensor& indices,
                           const Tensor& target) const = 0;

  // `experts` is [N, k], and table[e + 1], an int64, is expert e's place, or `places` for none.
  // This form is plain ATen, and does not wait for the device.
  [[nodiscard]] virtual SendPlan plan_send(const Tensor& experts, const Tensor& table,
                                           int64_t places) const;
};

}  // namespace conclave
