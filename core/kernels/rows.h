#pragma once

#include "core/kernels/tensor.h"

namespace conclave {

// Moves whole rows of a matrix. Indices are int32, and sums are taken in fp32 in a fixed order.
class RowsKernel {
 public:
  virtual ~RowsKernel() = default;

  // result[i] = Σ_j rows[slots[i, j]], leaving out slots of -1. With one column it is a gather.
  [[nodiscard]] virtual Tensor collect(const Tensor& rows, const Tensor& slots) const = 0;

  // target[indices[i]] += rows[i], for a gradient buffer as the target.
  virtual void scatter_add(const Tensor& rows, const Tensor& indices,
                           const Tensor& target) const = 0;
};

}  // namespace conclave
