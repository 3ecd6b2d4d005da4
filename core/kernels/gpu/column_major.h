#pragma once

#include <algorithm>

#include "core/kernels/tensor.h"

namespace conclave::gpu {

// The BLAS arguments for a GEMM of row-major tensors. BLAS is column-major, so it sees each matrix
// transposed and computes outᵀ = rightᵀ·leftᵀ. Members are named after gemm's arguments.
struct ColumnMajorProduct {
  struct Operand {
    explicit Operand(const Tensor& x)
        : data(x.data_ptr()),
          transposed(x.stride(1) != 1 && x.size(1) > 1),
          // A dimension of size 1 has an arbitrary stride, but BLAS still checks it.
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
