#pragma once

// SIMD code for the exact (fixed-point) sums that exact_sum.h defines.

#include "core/kernels/cpu/simd/vector.h"
#include "core/kernels/support/exact_sum.h"

namespace conclave::cpu {
namespace {

constexpr int half_lanes = lanes / 2;
using Doubles = double __attribute__((vector_size(8 * half_lanes)));
using HalfVec = float __attribute__((vector_size(4 * half_lanes)));

struct HalfVecs {
  HalfVec halves[2];
};

CONCLAVE_PORTABLE Doubles in_units(Doubles values, double rounder) {
  return (values + rounder) - rounder;
}

CONCLAVE_PORTABLE void add_exactly(void* row, int64_t offset, Vec values, int64_t count) {
#ifdef CONCLAVE_NEON  // GCC would cast through memory, and then keep a product's sums there
  const HalfVecs split{{vget_low_f32(values), vget_high_f32(values)}};
#else
  const auto split = __builtin_bit_cast(HalfVecs, values);
#endif
  double* sums = static_cast<double*>(row) + offset;
#pragma GCC unroll 2
  for (int i = 0; i < 2; ++i, sums += half_lanes, count -= half_lanes) {
    constexpr double shift = rounder(exact_unit);
    const Doubles sum = read<Doubles>(sums, 8 * count) +
                        in_units(__builtin_convertvector(split.halves[i], Doubles), shift);
    write(sums, sum * sum < exact_limit * exact_limit ? sum : __builtin_nan("") - Doubles{},
          8 * count);
  }
}

// Loads a vector as fp32 from an fp32 or exact row, and zeroes those elements of the row.
CONCLAVE_PORTABLE Vec take(void* row, Type type, int64_t offset, int64_t count) {
  if (type == Type::fp32) {
    const Vec values = load(row, type, offset, count);
    store(row, type, offset, Vec{}, count);
    return values;
  }
  HalfVecs values;
  double* sums = static_cast<double*>(row) + offset;
#pragma GCC unroll 2
  for (int i = 0; i < 2; ++i, sums += half_lanes, count -= half_lanes) {
    values.halves[i] = __builtin_convertvector(read<Doubles>(sums, 8 * count), HalfVec);
    write(sums, Doubles{}, 8 * count);
  }
  return __builtin_bit_cast(Vec, values);
}

inline void add_exact_squares(const double* values, int64_t size, double* sums) {
  constexpr double rounders[] = {rounder(square_units[0]), rounder(square_units[1]),
                                 rounder(square_units[2])};
  Doubles totals[3] = {};
  for (int64_t at = 0; at < size; at += half_lanes) {
    const auto narrowed =
        __builtin_convertvector(read<Doubles>(values + at, 8 * (size - at)), HalfVec);
    Doubles rest = __builtin_convertvector(narrowed, Doubles);
    rest *= rest;
#pragma GCC unroll 3
    for (int level = 0; level < 3; ++level) {
      const Doubles piece = in_units(rest, rounders[level]);
      totals[level] += piece;
      rest -= piece;
    }
  }
  for (int level = 0; level < 3; ++level) {
    for (int lane = 0; lane < half_lanes; ++lane) sums[level] += totals[level][lane];
  }
}

}  // namespace
}  // namespace conclave::cpu
