#pragma once

#include "core/kernels/tensor.h"

namespace conclave {

// The layout of the send buffer that dispatches N tokens to P destination ranks. A token is sent
// once to each rank that it needs. The buffer has S rows, sorted by destination, then by token.
struct SendPlan {
  Tensor counts;  // [P, 2] int64: the rows and the assignments sent to each destination
  Tensor tokens;  // [S or more, 1]: the token index of each row of the buffer
  Tensor slots;   // [N, P]: the buffer row of each token for each destination, or -1
};

// Gathers and scatters whole rows of a matrix. Indices are int32, and sums are taken in fp32 in a
// fixed order.
class RowsKernel {
 public:
  virtual ~RowsKernel() = default;

  // result[i] = Σ_j rows[slots[i, j]], skipping slots of -1. If `slots` has one column, this is a
  // gather.
  [[nodiscard]] virtual Tensor gather_sum(const Tensor& rows, const Tensor& slots) const = 0;

  // target[indices[i]] += rows[i]. `target` is a gradient buffer: fp32 or an exact sum.
  virtual void scatter_add(const Tensor& rows, const Tensor& indices,
                           const Tensor& target) const = 0;

  // Plans a dispatch to `destinations` ranks. `experts` is [N, k], with -1 for a dropped
  // assignment. `table` is int64, and table[e + 1] is the destination of expert e, or
  // `destinations` for none. The default implementation uses only ATen, and does not synchronise
  // with the device.
  [[nodiscard]] virtual SendPlan plan_send(const Tensor& experts, const Tensor& table,
                                           int64_t destinations) const;
};

}  // namespace conclave
