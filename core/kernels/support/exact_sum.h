#pragma once

// Sums that come out the same in any order, for parallel.reproducible.
//
// A gradient buffer of type fp64 is such a sum. Each contribution is rounded to a multiple of 2^-40
// before it is added, so the buffer holds integers in that unit, and adding them never rounds. That
// holds below 2^13. An element that reaches `exact_limit` becomes NaN, so the step is skipped.

#include <array>

namespace conclave {

// Adding this and taking it away again rounds to a multiple of `unit`, a power of two, any number
// below 2^51 units.
constexpr double rounder(double unit) { return 0x1.8p52 * unit; }

constexpr double exact_unit = 0x1p-40;
constexpr double exact_capacity = 0x1p53 * exact_unit;
constexpr double exact_limit = 1024;

// A square is cut into pieces in these units, which are summed apart. That is exact for up to 2^40
// elements, while their norm is under `exact_limit`.
constexpr std::array square_units{0x1p-31, 0x1p-45, 0x1p-59};

}  // namespace conclave
