#pragma once

#include <algorithm>

#include "core/kernels/tensor.h"

namespace conclave::gpu {

// A product of row-major tensors in the terms of a column-major BLAS, which sees each matrix
// transposed and so computes outᵀ = rightᵀ·leftᵀ. Names follow gemm's.
struct ColumnMajorProduct {
  struct Operand {
    explicit Operand(const Tensor& x)
        : data(x.data_ptr()),
          transposed(x.stride(1) != 1 && x.size(1) > 1),
          // The stride of a dimension of one is arbitrary, but BLAS still checks it.
          leading(std::max(x.stride(transposed ? 1 : 0), x.size(transposed ? 0 : 1))) {}

    void* data;
    bool transposed;
    int64_t leading;
  };

  ColumnMajorProduct(const Tensor& left, const Tensor& right, const Tensor& out)
      : m(out.size(1)), n(out.size(0)), k(left.size(1)), a(right), b(left), c(out) {}

  int64_t m;
  int64_t n;
  int64_t k;
  Operand a;
  Operand b;
  Operand c;
};

}  // namespace conclave::gpu
