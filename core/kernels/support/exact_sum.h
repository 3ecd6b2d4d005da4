#pragma once

// Exact sums: fixed-point sums that do not depend on their order, for parallel.reproducible.
//
// An fp64 gradient buffer is an exact sum. Each contribution is rounded to a multiple of 2^-40
// before it is added, so additions never round while the sum is below 2^13. An element that reaches
// `exact_limit` becomes NaN, which makes the optimizer skip the step.

#include <array>

namespace conclave {

// (x + rounder(unit)) - rounder(unit) rounds x to a multiple of `unit`. `unit` must be a power of
// two, and |x| below 2^51 units.
constexpr double rounder(double unit) { return 0x1.8p52 * unit; }

constexpr double exact_unit = 0x1p-40;
constexpr double exact_capacity = 0x1p53 * exact_unit;
constexpr double exact_limit = 1024;

// For the gradient norm, each square is split into a multiple of each of these units, and each unit
// has its own sum. The sums are exact for up to 2^40 elements whose norm is under `exact_limit`.
constexpr std::array square_units{0x1p-31, 0x1p-45, 0x1p-59};

}  // namespace conclave
