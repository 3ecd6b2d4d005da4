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

template <Type Precision, int Rows>
void multiply_rows(const Matrix left, const Matrix right, const Matrix addend, const Matrix out,
                   const GemmShape extent) {
  constexpr int group = registers / 8;  // of columns
  constexpr int64_t bytes_ahead = 8 << 10;
  const int64_t bytes = extent.depth * size_of(Precision);
  const int64_t ahead =
      round_up(ceil_div(bytes_ahead, bytes), group) * right.stride * size_of(Precision);
  const char* rows[Rows];
  for (int r = 0; r < Rows; ++r) rows[r] = left.row(r);
  for (int64_t column = 0; column < extent.columns; column += group) {
    const char* weights[group];
    for (int c = 0; c < group; ++c) weights[c] = right.row(smaller(column + c, extent.columns - 1));
    Vec sums[Rows][group] = {};
    const auto step = [&](int64_t at, int64_t count) __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (int c = 0; c < group; ++c) {
        __builtin_prefetch(weights[c] + ahead + at, 0, 2);
        const Vec weight = read<Vec>(weights[c] + at, count);
#pragma GCC unroll 4
        for (int r = 0; r < Rows; ++r)
          sums[r][c] = add_products<Precision>(sums[r][c], read<Vec>(rows[r] + at, count), weight);
      }
    };
    constexpr int64_t whole = sizeof(Vec);
    int64_t at = 0;
    for (; at + whole <= bytes; at += whole) step(at, whole);
    if (at < bytes) step(at, bytes - at);
    const int64_t count = smaller(group, extent.columns - column);
    for (int r = 0; r < Rows; ++r) {
      Vec totals{};
      for (int c = 0; c < group; ++c) totals[c] = sum_of(sums[r][c]);
      if (addend.data) totals += load(addend.row(r), addend.type, column, count);
      store(out.row(r), out.type, column, totals, count);
    }
  }
}

template <Type Precision>
void multiply_few_in(const Matrix& left, const Matrix& right, const Matrix& addend,
                     const Matrix& out, const GemmShape& extent) {
  static_assert(few_rows == 4);
  (extent.rows == 1   ? multiply_rows<Precision, 1>
   : extent.rows == 2 ? multiply_rows<Precision, 2>
   : extent.rows == 3 ? multiply_rows<Precision, 3>
                      : multiply_rows<Precision, 4>)(left, right, addend, out, extent);
}

inline void multiply_few(const Matrix& left, const Matrix& right, const Matrix& addend,
                         const Matrix& out, const GemmShape& extent) {
  (right.type == Type::fp32 ? multiply_few_in<Type::fp32>
                            : multiply_few_in<Type::bf16>)(left, right, addend, out, extent);
}

}  // namespace
}  // namespace conclave::cpu
