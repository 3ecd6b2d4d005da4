#pragma once

// The values of floating-point types that are narrower than fp32, exactly, on any processor.

#include "core/util/portable.h"

namespace conclave {

// `magnitude` is an exponent with this bias, and then this many bits of fraction.
template <int fraction_bits, int bias>
CONCLAVE_PORTABLE float from_small_float(uint32_t sign, uint32_t magnitude, bool is_nan) {
  constexpr float least = 1.0F / (1 << (bias - 1 + fraction_bits));
  const uint32_t normal = (magnitude << (23 - fraction_bits)) + ((127 - bias) << 23);
  const auto subnormal =
      same_bits<uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * least);
  const uint32_t bits = magnitude >> fraction_bits == 0 ? subnormal : normal;
  return same_bits<float>(sign << 31 | (is_nan ? 0x7fc00000 : bits));
}

// These are scales, so an infinity is damage, and reads as NaN too.
CONCLAVE_PORTABLE float from_fp16(uint32_t bits) {
  return from_small_float<10, 15>(bits >> 15, bits & 0x7fff, (bits & 0x7c00) == 0x7c00);
}

CONCLAVE_PORTABLE float from_e4m3(uint32_t bits) {
  return from_small_float<3, 7>(bits >> 7, bits & 0x7f, (bits & 0x7f) == 0x7f);
}

// 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and then their negatives.
CONCLAVE_PORTABLE float from_e2m1(uint32_t bits) {
  return from_small_float<1, 1>(bits >> 3, bits & 7, false);
}

// 2^(bits - 127).
CONCLAVE_PORTABLE float from_e8m0(uint32_t bits) {
  return same_bits<float>(bits == 0 ? uint32_t{1} << 22 : bits << 23);
}

}  // namespace conclave
