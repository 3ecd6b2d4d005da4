#pragma once

// The blocks of the quantised formats, for host, SIMD and GPU code. The first five are GGUF's.
//
// Element i of a block is scale(i) * code(i) - minimum(i), and the `group` elements from any
// multiple of `group` share a scale and a minimum. At most one operation of that rounds, so the
// value is the same with and without fused multiply-adds. A block is aligned to at most 4 bytes.

#include <cstdint>

#include "core/elements/element_type.h"
#include "core/elements/small_floats.h"

namespace conclave {

// Of 32 codes in 16 bytes: element i has the low four bits of byte i, and element i + 16 the high.
CONCLAVE_PORTABLE int nibble_at(const uint8_t* bytes, int i) {
  return bytes[i & 15] >> (i >> 4 << 2) & 15;
}

struct [[gnu::may_alias]] Q8Block {
  static constexpr ElementType type = ElementType::q8_0;
  static constexpr int size = 32, group = 32;
  uint16_t d;  // fp16
  int8_t codes[32];

  [[nodiscard]] CONCLAVE_PORTABLE float scale(int) const { return from_fp16(d); }
  [[nodiscard]] CONCLAVE_PORTABLE float code(int i) const { return codes[i]; }
};

struct [[gnu::may_alias]] Q6KBlock {
  static constexpr ElementType type = ElementType::q6_k;
  static constexpr int size = 256, group = 16;
  uint8_t low[128];  // in each half of the block, elements i and i + 64 share a byte
  uint8_t high[64];  // and here i, i + 32, i + 64 and i + 96 do
  int8_t scales[16];
  uint16_t d;  // fp16

  [[nodiscard]] CONCLAVE_PORTABLE float scale(int i) const {
    return from_fp16(d) * static_cast<float>(scales[i >> 4]);
  }
  [[nodiscard]] CONCLAVE_PORTABLE float code(int i) const {
    const int four = low[(i >> 7 << 6) + (i & 63)] >> (i >> 4 & 4) & 15;
    const int two = high[(i >> 7 << 5) + (i & 31)] >> (i >> 4 & 6) & 3;
    return static_cast<float>((four | two << 4) - 32);
  }
};

struct [[gnu::may_alias]] Q5Block {
  static constexpr ElementType type = ElementType::q5_0;
  static constexpr int size = 32, group = 32;
  uint16_t d;       // fp16
  uint8_t high[4];  // bit i is the fifth of element i
  uint8_t codes[16];

  [[nodiscard]] CONCLAVE_PORTABLE float scale(int) const { return from_fp16(d); }
  [[nodiscard]] CONCLAVE_PORTABLE float code(int i) const {
    return static_cast<float>((nibble_at(codes, i) | (high[i >> 3] >> (i & 7) & 1) << 4) - 16);
  }
};

struct [[gnu::may_alias]] Q4KBlock {
  static constexpr ElementType type = ElementType::q4_k;
  static constexpr int size = 256, group = 32;
  uint16_t d, dmin;  // fp16
  // Six bits each. Bytes 0 to 3 have the first four scales, and 4 to 7 the first four minima. Their
  // top two bits complete the other four of each, whose low bits are the nibbles of bytes 8 to 11.
  uint8_t scales[12];
  uint8_t codes[128];  // in each 64 elements, i and i + 32 share a byte

  // `which` is 0 for the scale of group g, and 4 for its minimum.
  [[nodiscard]] CONCLAVE_PORTABLE int six_bits(int g, int which) const {
    if (g < 4) return scales[g + which] & 63;
    return (scales[g + 4] >> which & 15) | scales[g - 4 + which] >> 6 << 4;
  }
  [[nodiscard]] CONCLAVE_PORTABLE float scale(int i) const {
    return from_fp16(d) * static_cast<float>(six_bits(i >> 5, 0));
  }
  [[nodiscard]] CONCLAVE_PORTABLE float minimum(int i) const {
    return from_fp16(dmin) * static_cast<float>(six_bits(i >> 5, 4));
  }
  [[nodiscard]] CONCLAVE_PORTABLE float code(int i) const {
    return static_cast<float>(codes[(i >> 6 << 5) + (i & 31)] >> (i >> 3 & 4) & 15);
  }
};

struct [[gnu::may_alias]] Mxfp4Block {
  static constexpr ElementType type = ElementType::mxfp4;
  static constexpr int size = 32, group = 32;
  uint8_t exponent;   // E8M0
  uint8_t codes[16];  // E2M1

  [[nodiscard]] CONCLAVE_PORTABLE float scale(int) const { return from_e8m0(exponent); }
  [[nodiscard]] CONCLAVE_PORTABLE float code(int i) const { return from_e2m1(nibble_at(codes, i)); }
};

// One row of a publisher's square of 128 by 128, with a copy of the square's scale.
struct [[gnu::may_alias]] Fp8Block {
  static constexpr ElementType type = ElementType::block_fp8;
  static constexpr int size = 128, group = 128;
  float d;
  uint8_t codes[128];  // E4M3

  [[nodiscard]] CONCLAVE_PORTABLE float scale(int) const { return d; }
  [[nodiscard]] CONCLAVE_PORTABLE float code(int i) const { return from_e4m3(codes[i]); }
};

// A group of compressed-tensors. fp32 holds its scale exactly, whichever type that came in.
struct [[gnu::may_alias]] Int4Block {
  static constexpr ElementType type = ElementType::int4;
  static constexpr int size = 32, group = 32;
  float d;
  uint8_t codes[16];  // plus 8

  [[nodiscard]] CONCLAVE_PORTABLE float scale(int) const { return d; }
  [[nodiscard]] CONCLAVE_PORTABLE float code(int i) const {
    return static_cast<float>(nibble_at(codes, i) - 8);
  }
};

// Elements [first, first + count) of a block. `count` divides both Block::group and `first`.
template <int count, class Block>
CONCLAVE_PORTABLE void decode_run(const Block& block, int first, float* out) {
  static_assert(Block::group % count == 0);
  const float scale = block.scale(first);
  float minimum = 0;
  if constexpr (Block::type == ElementType::q4_k) minimum = block.minimum(first);
  CONCLAVE_UNROLL
  for (int i = 0; i < count; ++i) out[i] = scale * block.code(first + i) - minimum;
}

template <class Block>
struct BlockTag {
  using Type = Block;
};

// Calls body(BlockTag<Block>()) with the Block of `type`, which must be quantised.
template <class Body>
CONCLAVE_PORTABLE auto with_block(ElementType type, Body body) {
  if (type == Q8Block::type) return body(BlockTag<Q8Block>());
  if (type == Q6KBlock::type) return body(BlockTag<Q6KBlock>());
  if (type == Q5Block::type) return body(BlockTag<Q5Block>());
  if (type == Q4KBlock::type) return body(BlockTag<Q4KBlock>());
  if (type == Mxfp4Block::type) return body(BlockTag<Mxfp4Block>());
  if (type == Fp8Block::type) return body(BlockTag<Fp8Block>());
  return body(BlockTag<Int4Block>());
}

}  // namespace conclave
