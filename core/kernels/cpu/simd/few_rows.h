#pragma once

// A product of a few rows is bound by memory, so it reads its weights once, as they are stored.

#include "core/kernels/cpu/simd/product.h"

namespace conclave::cpu {
namespace {

template <Type Precision>
CONCLAVE_PORTABLE Vec add_products(Vec sum, Vec a, Vec b) {
  if constexpr (Precision == Type::fp32) return sum + a * b;
#ifdef CONCLAVE_MULTIPLIES_BF16
  return add_pair_products(sum, a, b);
#else
  return (sum + upper_values(a) * upper_values(b)) + lower_values(a) * lower_values(b);
#endif
}

constexpr int few_columns = registers / 8;
constexpr int few_at_once = 6;  // rows

// Lane c of the result is the sum of all lanes of vector c.
CONCLAVE_PORTABLE Vec sums_by_lane(Vec (&vectors)[few_columns]) {
#pragma GCC unroll 4
  for (int distance = 1; distance < lanes; distance *= 2) {
    if (distance >= few_columns) vectors[0] += swapped(vectors[0], distance);
    for (int c = 0; c + distance < few_columns; c += 2 * distance) {
      const auto is_upper = (lane_numbers() & distance) != 0;
      const Vec a = vectors[c];
      const Vec b = vectors[c + distance];
      vectors[c] = (is_upper ? b : a) + swapped(is_upper ? a : b, distance);
    }
  }
  return vectors[0];
}

// What all rows share while they meet some columns.
struct FewColumns {
  const char* weights[few_columns];
  int64_t first;
  int64_t count;
  int64_t bytes;      // of each
  const char* ahead;  // the weights to prefetch, which it moves on by `pace` for each that it reads
  int64_t pace;
};

template <Type Precision, int Rows>
CONCLAVE_PORTABLE void multiply_rows(const Matrix& left, int64_t row, FewColumns& columns,
                                     const Matrix& addend, const Matrix& out) {
  const char* rows[Rows];
  for (int r = 0; r < Rows; ++r) rows[r] = left.row(row + r);
  Vec sums[Rows][few_columns] = {};
  const auto step = [&](int64_t at, int64_t count) __attribute__((always_inline)) {
    Vec weights[few_columns];
    for (int c = 0; c < few_columns; ++c) {
      __builtin_prefetch(columns.ahead, 0, 2);
      columns.ahead += columns.pace;
      weights[c] = read<Vec>(columns.weights[c] + at, count);
    }
    for (int r = 0; r < Rows; ++r) {
      const Vec values = read<Vec>(rows[r] + at, count);
      for (int c = 0; c < few_columns; ++c)
        sums[r][c] = add_products<Precision>(sums[r][c], values, weights[c]);
    }
  };
  constexpr int64_t whole = sizeof(Vec);
  int64_t at = 0;
  for (; at + whole <= columns.bytes; at += whole) step(at, whole);
  if (at < columns.bytes) step(at, columns.bytes - at);
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
    Vec totals = sums_by_lane(sums[r]);
    if (addend.data) totals += load(addend.row(row + r), addend.type, columns.first, columns.count);
    store(out.row(row + r), out.type, columns.first, totals, columns.count);
  }
}

// The rows go in strips of `Rows`, and then of one fewer. Each strip finds the columns in the
// cache, and prefetches its share of later ones, so that the memory is busy all the time.
template <Type Precision, int Rows>
void multiply_strips(const Matrix left, const Matrix right, const Matrix addend, const Matrix out,
                     const GemmShape extent) {
  constexpr int64_t bytes_ahead = 8 << 10;
  const int64_t strips = ceil_div(extent.rows, Rows);
  const int64_t in_full_strips = Rows * (extent.rows - strips * (Rows - 1));
  FewColumns columns{.bytes = extent.depth * size_of(Precision),
                     .pace = ceil_div(sizeof(Vec), strips)};
  const int64_t ahead = round_up(bytes_ahead, few_columns * right.stride * size_of(Precision));
  for (; columns.first < extent.columns; columns.first += few_columns) {
    columns.count = smaller(few_columns, extent.columns - columns.first);
    for (int c = 0; c < few_columns; ++c)
      columns.weights[c] = right.row(columns.first + smaller(c, columns.count - 1));
    columns.ahead = columns.weights[0] + ahead;
    int64_t row = 0;
    for (; row < in_full_strips; row += Rows)
      multiply_rows<Precision, Rows>(left, row, columns, addend, out);
    if constexpr (Rows > 1) {
      for (; row < extent.rows; row += Rows - 1)
        multiply_rows<Precision, Rows - 1>(left, row, columns, addend, out);
    }
  }
}

template <Type Precision, int Rows = few_at_once>
void multiply_few_in(const Matrix& left, const Matrix& right, const Matrix& addend,
                     const Matrix& out, const GemmShape& extent) {
  if constexpr (Rows > 1) {
    if (ceil_div(extent.rows, ceil_div(extent.rows, few_at_once)) < Rows)
      return multiply_few_in<Precision, Rows - 1>(left, right, addend, out, extent);
  }
  multiply_strips<Precision, Rows>(left, right, addend, out, extent);
}

inline void multiply_few(const Matrix& left, const Matrix& right, const Matrix& addend,
                         const Matrix& out, const GemmShape& extent) {
  (right.type == Type::fp32 ? multiply_few_in<Type::fp32>
                            : multiply_few_in<Type::bf16>)(left, right, addend, out, extent);
}

}  // namespace
}  // namespace conclave::cpu
