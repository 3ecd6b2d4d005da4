#pragma once

// How master weights and moments are kept in few bytes. Each function takes the bits of fp32
// values, as a uint32_t or a SIMD vector of them. A bf16 value is the upper half of such a word.
//
// In bf16 a master weight is not stored. It follows from the bf16 weight that it rounds to, its own
// low 16 bits, and whether that rounding went away from zero. Ties go to even, so the low bits
// alone do not tell. That last bit is the sign of the second moment, which is otherwise never
// negative. Muon has no such moment, so it avoids the ties that would need the mark.

#include "core/util/portable.h"

namespace conclave {

constexpr uint32_t sign_bit = 0x80000000;
constexpr uint32_t upper_half = 0xffff0000;

template <class Word>
struct SplitWeight {
  Word rounded;  // in the upper half
  Word low;      // in the lower half
  Word mark;     // sign_bit or 0
};

template <class Word>
CONCLAVE_PORTABLE SplitWeight<Word> split_weight(Word master) {
  const Word bits = (master & ~sign_bit) > 0x7f800000 ? Word{} + 0x7fc00000 : master;  // one NaN
  const Word rounded = (bits + 0x7fff + ((bits >> 16) & 1)) & upper_half;
  return {rounded, bits & ~upper_half, ((rounded ^ bits) << 15) & sign_bit};
}

template <class Word>
CONCLAVE_PORTABLE Word join_weight(Word rounded, Word low, Word marked_moment) {
  return (rounded - ((marked_moment & sign_bit) >> 15)) | low;
}

// Moves a master weight that is a tie, and rounds away from zero, by one unit in its last place.
// Low bits above one half then mean that the rounding went away from zero.
CONCLAVE_PORTABLE SplitWeight<uint32_t> split_unmarked(uint32_t master) {
  return split_weight<uint32_t>(master + ((master & 0x1ffff) == 0x18000 ? 1 : 0));
}

CONCLAVE_PORTABLE uint32_t join_unmarked(uint32_t rounded, uint32_t low) {
  return join_weight<uint32_t>(rounded, low, low > 0x8000 ? sign_bit : 0);
}

// 32 random bits for the element of a parameter that has this index, modulo 2^32. The mixing is
// that of MurmurHash3.
template <class Word>
CONCLAVE_PORTABLE Word rounding_noise(uint32_t key, Word index) {
  Word bits = index * 0x9e3779b9 + key;
  bits = (bits ^ (bits >> 16)) * 0x85ebca6b;
  bits = (bits ^ (bits >> 13)) * 0xc2b2ae35;
  return bits ^ (bits >> 16);
}

// Rounds to one of the two nearest bf16 values, without bias. It uses the lower half of `noise`.
template <class Word>
CONCLAVE_PORTABLE Word round_stochastically(Word value, Word noise) {
  return (value + (noise & ~upper_half)) & upper_half;
}

}  // namespace conclave
