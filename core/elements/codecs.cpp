#include "core/elements/codecs.h"

#include <c10/util/Float8_e4m3fn.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <cmath>
#include <cstring>

namespace conclave {
namespace {

// Magnitudes are compared as integers, so a NaN is the largest.
template <int size>
float largest_magnitude(const float* values) {
  int32_t largest = 0;
  for (int i = 0; i < size; ++i)
    largest = std::max(largest, same_bits<int32_t>(values[i]) & 0x7fffffff);
  return same_bits<float>(largest);
}

// A scale too small to be inverted gives codes of zero.
float inverse_of(float scale) { return std::abs(scale) < 0x1p-126F ? 0 : 1 / scale; }

// Halves go away from zero.
int nearest_whole(float value) {
  return static_cast<int>(value + std::copysign(0x1.fffffep-2F, value));
}

void pack_nibbles(const int* codes, uint8_t* bytes) {
  for (int i = 0; i < 16; ++i) bytes[i] = (codes[i] & 15) | (codes[i + 16] & 15) << 4;
}

// Q8_0, Q5_0 and MXFP4 follow GGUF's rules, so they give the bytes that other programs give.

void fit_block(const float* values, Q8Block& block) {
  const float scale = largest_magnitude<32>(values) / 127;
  const float inverse = inverse_of(scale);
  block.d = c10::Half(scale).x;
  int codes[32];
  for (int i = 0; i < 32; ++i) codes[i] = nearest_whole(values[i] * inverse);
  std::ranges::copy(codes, block.codes);
}

void fit_block(const float* values, Q5Block& block) {
  const float largest = largest_magnitude<32>(values);
  const auto is_largest = [&](float value) { return std::abs(value) == largest; };
  const float scale = *std::find_if(values, values + 32, is_largest) / -16;
  const float inverse = inverse_of(scale);
  block.d = c10::Half(scale).x;
  int codes[32];
  for (int i = 0; i < 32; ++i)
    codes[i] = std::min(31, static_cast<int>(values[i] * inverse + 16.5F));
  pack_nibbles(codes, block.codes);
  uint32_t high = 0;
  for (int i = 0; i < 32; ++i) high |= static_cast<uint32_t>(codes[i] >> 4) << i;
  std::memcpy(block.high, &high, sizeof high);
}

void fit_block(const float* values, Mxfp4Block& block) {
  block.exponent = std::max(0, (same_bits<int32_t>(largest_magnitude<32>(values)) >> 23) - 2);
  const float inverse = from_e8m0(254 - block.exponent);
  int codes[32];
  for (int i = 0; i < 32; ++i) {
    const float magnitude = std::abs(values[i]) * inverse;
    int code = 0;
    for (const float midpoint : {0.25F, 0.75F, 1.25F, 1.75F, 2.5F, 3.5F, 5.0F})
      code += static_cast<int>(magnitude > midpoint);
    codes[i] = code > 0 && values[i] < 0 ? code + 8 : code;
  }
  pack_nibbles(codes, block.codes);
}

void fit_block(const float* values, Fp8Block& block) {
  block.d = largest_magnitude<128>(values) / 448;
  const float inverse = inverse_of(block.d);
  for (int i = 0; i < 128; ++i) block.codes[i] = c10::Float8_e4m3fn(values[i] * inverse).x;
}

void fit_block(const float* values, Int4Block& block) {
  block.d = largest_magnitude<32>(values) / 7.5F;
  const float inverse = inverse_of(block.d);
  int codes[32];
  for (int i = 0; i < 32; ++i) codes[i] = std::clamp(nearest_whole(values[i] * inverse), -8, 7) + 8;
  pack_nibbles(codes, block.codes);
}

// Each scale times the largest code must be finite.
template <class Block>
bool is_sound_block(const Block& block) {
  if constexpr (Block::type == ElementType::q4_k) {
    return std::isfinite(from_fp16(block.d) + from_fp16(block.dmin));
  } else if constexpr (Block::type == ElementType::block_fp8) {
    int nans = 0;
    for (const uint8_t code : block.codes) nans += static_cast<int>((code & 0x7f) == 0x7f);
    return nans == 0 && std::isfinite(block.d * 448);
  } else {
    return std::isfinite(block.scale(0) * 8);
  }
}

// For a format whose codes are the whole numbers from `least` to `most`.
template <class Block>
int nudged(const Block& block, int i, float value, float draw, int least, int most) {
  float held = 0;
  decode_run<1>(block, i, &held);
  const double place = block.code(i) + double{(value - held) * inverse_of(block.scale(i))};
  return static_cast<int>(std::clamp<double>(std::floor(place + draw), least, most));
}

}  // namespace

void nudge_codes(const float* values, const float* draws, Q8Block& block) {
  for (int i = 0; i < Q8Block::size; ++i)
    block.codes[i] = static_cast<int8_t>(nudged(block, i, values[i], draws[i], -127, 127));
}

void nudge_codes(const float* values, const float* draws, Q4KBlock& block) {
  for (int i = 0; i < Q4KBlock::size; ++i) {
    const int shift = i >> 3 & 4;
    uint8_t& pair = block.codes[(i >> 6 << 5) + (i & 31)];
    pair = (pair & 0xf0 >> shift) | nudged(block, i, values[i], draws[i], 0, 15) << shift;
  }
}

void nudge_codes(const float* values, const float* draws, Mxfp4Block& block) {
  int codes[Mxfp4Block::size];
  for (int i = 0; i < Mxfp4Block::size; ++i) {
    const float magnitude = std::abs(values[i]) / block.scale(i);
    int below = 0;
    while (below < 6 && magnitude >= from_e2m1(below + 1)) ++below;
    const float share = (magnitude - from_e2m1(below)) / (from_e2m1(below + 1) - from_e2m1(below));
    codes[i] = below + (draws[i] < share ? 1 : 0) + (std::signbit(values[i]) ? 8 : 0);
  }
  pack_nibbles(codes, block.codes);
}

template <class Block>
void Codec<Block>::decode(const char* bytes, std::span<float> out) {
  constexpr int run = 16;
  for (size_t at = 0; at < out.size(); at += Block::size, bytes += sizeof(Block)) {
    Block block;
    std::memcpy(&block, bytes, sizeof block);
#pragma GCC unroll 16
    for (int first = 0; first < Block::size; first += run)
      decode_run<run>(block, first, &out[at + first]);
  }
}

template <class Block>
void Codec<Block>::encode(std::span<const float> values, char* bytes) {
  constexpr float beyond_any_weight = 0x1p40F;  // sums of squares stay finite below this
  for (size_t at = 0; at < values.size(); at += Block::size, bytes += sizeof(Block)) {
    if (largest_magnitude<Block::size>(&values[at]) < beyond_any_weight) {
      Block block{};
      fit_block(&values[at], block);
      std::memcpy(bytes, &block, sizeof block);
    } else {
      std::memset(bytes, 0xff, sizeof(Block));  // which is NaN in every type of scale
    }
  }
}

template <class Block>
bool Codec<Block>::is_sound(const char* bytes, int64_t blocks) {
  for (; blocks > 0; --blocks, bytes += sizeof(Block)) {
    Block block;
    std::memcpy(&block, bytes, sizeof block);
    if (!is_sound_block(block)) return false;
  }
  return true;
}

template struct Codec<Q8Block>;
template struct Codec<Q6KBlock>;
template struct Codec<Q5Block>;
template struct Codec<Q4KBlock>;
template struct Codec<Mxfp4Block>;
template struct Codec<Fp8Block>;
template struct Codec<Int4Block>;

}  // namespace conclave
