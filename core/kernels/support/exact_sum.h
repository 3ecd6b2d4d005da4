#pragma once

// Exact sums: fixed-point sums that do not depend on their order, for parallel.reproducible.
//
// An fp64 gradient buffer is an exact sum. Each contribution is rounded to a multiple of 2^-40
// before it is added, so additions never round while the sum is below 2^13. An element that reaches
// `exact_limit` becomes NaN, which makes the optimizer skip the step.

#include <array>

#include "core/util/portable.h"

namespace conclave {

// (x + rounder(unit)) - rounder(unit) rounds x to a multiple of `unit`. `unit` must be a power of
// two, and |x| below 2^51 units.
CONCLAVE_PORTABLE constexpr double rounder(double unit) { return 0x1.8p52 * unit; }

CONCLAVE_PORTABLE double rounded_to(double unit, double x) {
  return x + rounder(unit) - rounder(unit);
}

constexpr double exact_unit = 0x1p-40;
constexpr double exact_capacity = 0x1p53 * exact_unit;
constexpr double exact_limit = 1024;

// Losses are rounded to multiples of this, so that fp64 adds them exactly up to a total of 2^31.
constexpr double loss_unit = 0x1p-22;

// For the gradient norm, each square is split into a multiple of each of these units, and each unit
// has its own sum. The sums are exact for up to 2^40 elements whose norm is under `exact_limit`.
CONCLAVE_PORTABLE constexpr double square_unit(int level) {
  return level == 0 ? 0x1p-31 : level == 1 ? 0x1p-45 : 0x1p-59;
}
inline constexpr std::array square_units{square_unit(0), square_unit(1), square_unit(2)};

}  // namespace conclave
