#pragma once

#include <cstdint>

#include "core/elements/element_type.h"
#include "core/util/portable.h"

namespace conclave::cpu {

// An element type, whose value is its size in bytes. An exact sum (exact_sum.h) can only be
// accumulated into. Quantised blocks can only be a GEMM's right operand, and are counted in bytes.
enum class Type : std::uint8_t { blocks = 1, bf16 = 2, fp32 = 4, exact = 8 };

CONCLAVE_PORTABLE constexpr int64_t size_of(Type type) { return static_cast<int64_t>(type); }

// A quantised format, with the sizes of its block.
struct BlockLayout {
  ElementType format = ElementType::fp32;
  uint8_t bytes = 0;
  int16_t elements = 1;
};

// A view of row-major storage. It has no sizes: each call that uses it passes them.
struct Matrix {
  void* data = nullptr;
  Type type = Type::fp32;
  int64_t stride = 0;               // elements between stored rows
  const int32_t* gather = nullptr;  // if set, row i is stored row gather[i]
  bool transposed = false;
  BlockLayout blocks;  // for Type::blocks, whose views start at a block

  // The size of this many elements of a stored row.
  [[nodiscard]] CONCLAVE_PORTABLE int64_t bytes_in(int64_t count) const {
    return type == Type::blocks ? count / blocks.elements * blocks.bytes : count * size_of(type);
  }

  // The start of stored row `index`. This ignores `transposed`.
  [[nodiscard]] CONCLAVE_PORTABLE char* row(int64_t index) const {
    return static_cast<char*>(data) + (gather ? gather[index] : index) * stride * size_of(type);
  }

  // The view whose first element is (first_row, first_column) of this one.
  [[nodiscard]] CONCLAVE_PORTABLE Matrix from(int64_t first_row, int64_t first_column = 0) const {
    const int64_t down = transposed ? first_column : first_row;
    const int64_t across = transposed ? first_row : first_column;
    Matrix view = *this;
    view.data =
        static_cast<char*>(data) + (gather ? 0 : down * stride * size_of(type)) + bytes_in(across);
    view.gather = gather ? gather + down : nullptr;
    return view;
  }

  [[nodiscard]] CONCLAVE_PORTABLE Matrix t() const {
    return {data, type, stride, gather, !transposed, blocks};
  }

  // The view whose stored row i is this storage's row indices[i].
  [[nodiscard]] CONCLAVE_PORTABLE Matrix rows(const int32_t* indices) const {
    return {data, type, stride, indices, transposed, blocks};
  }
};

// The sizes of a GEMM: [rows, depth] times [depth, columns].
struct GemmShape {
  int64_t rows;
  int64_t columns;
  int64_t depth;
};

// A GEMM's right operand, packed into column panels of 32-bit words: [panel][depth word][column]. A
// word holds one fp32 value, or two bf16 values that are adjacent in depth.
struct Packed {
  float* words;
  int64_t panel_stride;
  Type precision;
};

// Rows of memory that a GEMM prefetches at an even pace while it runs.
struct PrefetchRange {
  const char* first = nullptr;
  int64_t stride = 0;  // in bytes, as is `width`
  int64_t width = 0;
  int64_t rows = 0;

  // The share that goes with [begin, end) of some work of this size.
  [[nodiscard]] PrefetchRange part(int64_t begin, int64_t end, int64_t size) const {
    if (rows == 0) return {};
    const int64_t skipped = rows * begin / size;
    return {first + skipped * stride, stride, width, rows * end / size - skipped};
  }
};

CONCLAVE_PORTABLE constexpr int64_t values_per_word(Type precision) {
  return 4 / size_of(precision);
}

// The largest depth, in words, that one call of Routines::multiply accepts.
constexpr int64_t max_depth_words = 256;
// The most rows for which Routines::multiply_few is faster than packing: for weights that it must
// widen or decode for every row, and for others.
constexpr int64_t few_rows = 4;
constexpr int64_t few_plain_rows = 32;

}  // namespace conclave::cpu
