#pragma once

// Decodes quantised blocks (elements/blocks.h) a vector at a time, to the same values as the plain
// decoders.

#include "core/elements/blocks.h"
#include "core/kernels/cpu/simd/vector.h"

namespace conclave::cpu {
namespace {

CONCLAVE_PORTABLE Vec to_floats(Ints values) { return __builtin_convertvector(values, Vec); }

template <class Value>
CONCLAVE_PORTABLE Value bytes_as(const void* bytes) {
  Value value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

// Sign-extends `lanes` bytes.
CONCLAVE_PORTABLE Ints load_bytes(const void* bytes) {
#if defined(__AVX512F__)
  return same_bits<Ints>(
      _mm512_maskz_cvtepi8_epi32(0xffff, _mm_loadu_si128(static_cast<const __m128i*>(bytes))));
#elif defined(__AVX2__)
  return same_bits<Ints>(_mm256_cvtepi8_epi32(_mm_loadu_si64(bytes)));
#elif defined(CONCLAVE_NEON)
  const int8x8_t values = vreinterpret_s8_u32(vdup_n_u32(bytes_as<uint32_t>(bytes)));
  return vmovl_s16(vget_low_s16(vmovl_s8(values)));
#else
  using Bytes = int8_t __attribute__((vector_size(4 * lanes)));
  const auto values = same_bits<Bytes>(Bits{bytes_as<uint32_t>(bytes)});
  return same_bits<Ints>(__builtin_shufflevector(values, values, 0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2,
                                                 3, 3, 3, 3)) >>
         24;
#endif
}

CONCLAVE_PORTABLE float fp16_value(uint16_t bits) {
#if defined(__F16C__)
  return _mm_cvtph_ps(_mm_cvtsi32_si128(bits))[0];
#elif defined(CONCLAVE_NEON)
  return same_bits<__fp16>(bits);
#else
  return from_fp16(bits);
#endif
}

// The vector form of nibble_at.
CONCLAVE_PORTABLE Ints nibbles_at(const uint8_t* bytes, int first) {
  return load_bytes(bytes + first % 16) >> first / 16 * 4 & 15;
}

CONCLAVE_PORTABLE Vec e2m1_values(Ints codes) {
#if defined(__AVX512F__)
  const Vec values = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6, 0, -0.5F, -1, -1.5F, -2, -3, -4, -6};
  return _mm512_maskz_permutexvar_ps(0xffff, same_bits<__m512i>(codes), values);
#elif defined(__AVX2__)
  const __m256i doubled = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12));
  const __m256i top_bytes = _mm256_shuffle_epi8(doubled, same_bits<__m256i>(codes << 24));
  return to_floats(same_bits<Ints>(top_bytes)) * 0x1p-25F;
#else
  const auto magnitude = same_bits<Bits>(codes & 7);
  const Bits bits = magnitude < 2 ? -magnitude & 0x3f000000 : (magnitude << 22) + 0x3f000000;
  return floats_of(bits | same_bits<Bits>(codes & 8) << 28);
#endif
}

// The vector forms of Block::code, for elements [first, first + lanes).

CONCLAVE_PORTABLE Vec codes_of(const Q8Block& block, int first) {
  return to_floats(load_bytes(block.codes + first));
}

CONCLAVE_PORTABLE Vec codes_of(const Q4KBlock& block, int first) {
  return to_floats(load_bytes(&block.codes[first / 64 * 32 + first % 32]) >> (first / 8 & 4) & 15);
}

CONCLAVE_PORTABLE Vec codes_of(const Mxfp4Block& block, int first) {
  return e2m1_values(nibbles_at(block.codes, first));
}

CONCLAVE_PORTABLE Vec codes_of(const Int4Block& block, int first) {
  return to_floats(nibbles_at(block.codes, first) - 8);
}

// No code is NaN: such a block is refused when it is read.
CONCLAVE_PORTABLE Vec codes_of(const Fp8Block& block, int first) {
  return floats_of(same_bits<Bits>(load_bytes(block.codes + first)) << 20 & 0x87f00000) * 0x1p120F;
}

// Of a block that is one group.
template <class Block>
CONCLAVE_PORTABLE float scale_of(const Block& block) {
  if constexpr (Block::type == ElementType::q8_0) return fp16_value(block.d);
  return block.scale(0);
}

// The scales of a Q4_K block's eight groups, and then their minima.
CONCLAVE_PORTABLE void unpack_scales(const Q4KBlock& block, float* out) {
  const auto first = bytes_as<uint64_t>(block.scales);
  const uint64_t last = bytes_as<uint32_t>(block.scales + 8);
  const uint64_t low = first & 0x3f3f3f3f3f3f3f3f;
  const uint64_t high =
      (first >> 2 & 0x3030303030303030) | ((last | last << 28) & 0x0f0f0f0f0f0f0f0f);
  const uint64_t bytes[2] = {(low & 0xffffffff) | high << 32, low >> 32 | high >> 32 << 32};
  const float d = fp16_value(block.d);
  const float dmin = fp16_value(block.dmin);
#pragma GCC unroll 4
  for (int at = 0; at < 16; at += lanes) {
    const Vec unit = lane_numbers() + at < 8 ? splat(d) : splat(dmin);
    store(out, at, unit * to_floats(load_bytes(reinterpret_cast<const char*>(bytes) + at)));
  }
}

template <class Block>
void decode_blocks(const char* bytes, int64_t count, float* out) {
  const auto* block = reinterpret_cast<const Block*>(bytes);
  for (const float* end = out + count; out != end; out += Block::size, ++block) {
    if constexpr (Block::type == ElementType::q4_k) {
      float scales[16];
      unpack_scales(*block, scales);
#pragma GCC unroll 64
      for (int at = 0; at < Block::size; at += lanes)
        store(out, at, codes_of(*block, at) * scales[at / 32] - scales[8 + at / 32]);
    } else {
      const float scale = scale_of(*block);
#pragma GCC unroll 32
      for (int at = 0; at < Block::size; at += lanes) store(out, at, codes_of(*block, at) * scale);
    }
  }
}

// Calls body(BlockTag<Block>()) for a format that can be held.
template <class Body>
CONCLAVE_PORTABLE void with_held_block(ElementType format, Body body) {
  with_block(format, [&]<class Block>(BlockTag<Block> tag) {
    if constexpr (can_be_held(Block::type)) body(tag);
  });
}

inline void decode(const Matrix& source, int64_t row, int64_t columns, float* out) {
  with_held_block(source.blocks.format, [&]<class Block>(BlockTag<Block>) {
    decode_blocks<Block>(source.row(row), columns, out);
  });
}

}  // namespace
}  // namespace conclave::cpu
