#pragma once

// The inner loops for quantised matrices, whose type is Type::blocks. Like those of routines.h,
// they are compiled for each instruction set. Every run of a stored row is whole blocks.

#include "core/kernels/cpu/matrix.h"

namespace conclave::cpu {

// The floats that hold an arranged row.
CONCLAVE_PORTABLE constexpr int64_t arranged_size(int64_t depth) { return depth + depth / 16; }

struct BlockRoutines {
  // The first `columns` values of a stored row.
  void (*decode)(const Matrix& source, int64_t row, int64_t columns, float* out);
  void (*pack)(const Matrix& right, int64_t depth, int64_t columns, const Packed& target);
  // Copies a matrix's first row into the form in which `multiply_few` takes it for this format.
  void (*arrange)(const Matrix& row, int64_t depth, ElementType format, float* out);
  // As in Routines, but the rows of `left` are arranged.
  void (*multiply_few)(const Matrix& left, const Matrix& right, const Matrix& addend,
                       const Matrix& out, const GemmShape& extent);
};

}  // namespace conclave::cpu
