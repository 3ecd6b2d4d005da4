#pragma once

#include "core/kernels/cpu/routines.h"
#include "core/kernels/cpu/threads.h"

namespace conclave::cpu {

// A packed block of this many columns and max_depth_words is 256 KiB, and stays in the L2 cache.
constexpr int64_t block_columns = 256;

enum class Write : std::uint8_t { replace, add };

// The CPU GEMM. Operands are rounded to `precision`, and accumulation is in fp32. A quantised
// right operand is decoded as it is packed, or for a few rows in registers, where it is not
// rounded.
struct Gemm {
  const Routines& simd;
  Type precision;

  // out = left·right, or out += left·right, on all available threads. If only one is available, it
  // also prefetches `ahead`.
  void multiply(const Matrix& left, const Matrix& right, const Matrix& out, const GemmShape& extent,
                Write write = Write::replace, const PrefetchRange& ahead = {}) const;

  // What a GEMM with this right operand reads first, for the one before it to prefetch.
  [[nodiscard]] PrefetchRange first_block(const Matrix& right, int64_t depth,
                                          int64_t columns) const;

  // Packs a right operand into `storage` for reuse. Later GEMMs may use all of it, or only its
  // leading rows and columns.
  [[nodiscard]] Packed pack(const Matrix& right, int64_t depth, int64_t columns,
                            Scratch& storage) const;

  // The part of a packed operand from this row and column on. The row is a multiple of
  // values_per_word, and the column of panel_width.
  [[nodiscard]] Packed from(const Packed& packed, int64_t row, int64_t column) const {
    return {packed.words + column / simd.panel_width * packed.panel_stride +
                row / values_per_word(precision) * simd.panel_width,
            packed.panel_stride, precision};
  }

  // Multiplies by a packed right operand, on the calling thread only.
  void multiply(const Matrix& left, const Packed& right, const Matrix& out, const GemmShape& extent,
                Write write = Write::replace) const;
};

// The memory of a matrix with these sizes, unless it gathers its rows.
inline PrefetchRange memory_of(const Matrix& matrix, int64_t rows, int64_t columns) {
  if (matrix.gather) return {};
  return {matrix.row(0), matrix.stride * size_of(matrix.type),
          matrix.bytes_in(matrix.transposed ? rows : columns), matrix.transposed ? columns : rows};
}

// Views contiguous fp32 rows of this width as a matrix.
CONCLAVE_PORTABLE Matrix dense(float* data, int64_t width) { return {data, Type::fp32, width}; }

}  // namespace conclave::cpu
