#pragma once

// cuBLAS's products on a matrix W, [out, in], that may be quantised. Such a matrix is decoded into
// one buffer, some rows at a time: as many multiples of 64 as fit `piece` elements, and at
// least 64.

#include "core/kernels/gpu/runner.h"
#include "core/kernels/gpu_options.h"

namespace conclave::gpu {

// y = x·Wᵀ. `y` may be a slice of wider rows.
void multiply_forward(const Runner& runner, const Tensor& x, const Weight& matrix, const Tensor& y,
                      int64_t piece = decoded_piece);

// d_x = d_y·W, or d_x += d_y·W if `add`. The pieces' terms are summed in fp32.
void multiply_backward(const Runner& runner, const Tensor& d_y, const Weight& matrix,
                       const Tensor& d_x, bool add, int64_t piece = decoded_piece);

// Fills `target` with the rows of a quantised matrix at `indices`, or without them its first rows.
void decode_rows(const Runner& runner, const Weight& matrix, const Tensor& indices,
                 const Tensor& target);

// Rows [first, end) of a matrix, or matrices of a stack, without their gradient.
inline Weight rows_of(const Weight& weight, int64_t first, int64_t end) {
  return {.value = weight.value.slice(0, first, end), .format = weight.format};
}

}  // namespace conclave::gpu
