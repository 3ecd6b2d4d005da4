#pragma once

// The product of a few rows with quantised weights, which are decoded in registers. Each group's
// codes meet the row in fp32, and only their sum is scaled.

#include "core/kernels/cpu/block_routines.h"
#include "core/kernels/cpu/simd/decoding.h"

namespace conclave::cpu {
namespace {

// A row's 256 values as a Q4_K block wants them. Its codes are loaded as words of eight nibbles. A
// mask picks the same nibble of each word and leaves it in place, so the values are sorted by
// nibble, and divided by its place value.
struct [[gnu::may_alias]] ArrangedRun {
  static constexpr int words = 32;
  float values[8][words];
  float sums[8];  // of each group, for its minimum
};

inline void arrange_run(const float* values, ArrangedRun& run) {
  for (int nibble = 0; nibble < 8; ++nibble) {
    const float factor = nibble == 7 ? 1 : 1.0F / static_cast<float>(1 << 4 * nibble);
    for (int word = 0; word < ArrangedRun::words; ++word) {
      run.values[nibble][word] =
          factor * values[word / 8 * 64 + nibble % 2 * 32 + word % 8 * 4 + nibble / 2];
    }
  }
  for (int group = 0; group < 8; ++group) {
    Vec sum{};
    for (int at = 0; at < 32; at += lanes) sum += load(values, group * 32 + at);
    run.sums[group] = sum_of(sum);
  }
}

inline void arrange(const Matrix& row, int64_t depth, ElementType format, float* out) {
  const auto widen_to = [&](float* target, int64_t begin, int64_t count) {
    for (int64_t at = 0; at < count; at += lanes)
      store(target, at, load(row.row(0), row.type, begin + at));
  };
  if (format != ElementType::q4_k) return widen_to(out, 0, depth);
  static_assert(sizeof(ArrangedRun) <= sizeof(float) * arranged_size(Q4KBlock::size));
  auto* run = reinterpret_cast<ArrangedRun*>(out);
  for (int64_t done = 0; done < depth; done += Q4KBlock::size) {
    float values[Q4KBlock::size];
    widen_to(values, done, Q4KBlock::size);
    arrange_run(values, *run++);
  }
}

// Far enough to hide the memory's latency, for a product that reads its weights in order.
constexpr int64_t streamed_bytes_ahead = 2048;

template <class Block>
CONCLAVE_PORTABLE void prefetch_after(const Block& block) {
#pragma GCC unroll 4
  for (int64_t at = 0; at < int64_t{sizeof block}; at += cache_line)
    __builtin_prefetch(reinterpret_cast<const char*>(&block) + streamed_bytes_ahead + at);
}

template <class Block>
CONCLAVE_PORTABLE float dot(const Block* blocks, const float* row, int64_t depth) {
  Vec total{};
  for (const float* end = row + depth; row != end; row += Block::size, ++blocks) {
    prefetch_after(*blocks);
    Vec sum = codes_of(*blocks, 0) * load(row, 0);
#pragma GCC unroll 32
    for (int at = lanes; at < Block::size; at += lanes)
      sum += codes_of(*blocks, at) * load(row, at);
    total += sum * scale_of(*blocks);
  }
  return sum_of(total);
}

CONCLAVE_PORTABLE float dot(const Q4KBlock* blocks, const float* row, int64_t depth) {
  const auto* run = reinterpret_cast<const ArrangedRun*>(row);
  Vec totals[2] = {};  // of the even groups, and the odd
  for (const Q4KBlock* end = blocks + depth / Q4KBlock::size; blocks != end; ++blocks, ++run) {
    prefetch_after(*blocks);
    float scales[16];
    unpack_scales(*blocks, scales);
#pragma GCC unroll 8
    for (int word = 0; word < ArrangedRun::words; word += lanes) {
      const auto words = read<Bits>(blocks->codes + 4 * word, sizeof(Bits));
      const auto term = [&](int nibble) {
        const Bits codes = nibble == 7 ? words >> 28 : words & 15U << 4 * nibble;
        return to_floats(same_bits<Ints>(codes)) * load(run->values[nibble], word);
      };
#pragma GCC unroll 2
      for (int odd = 0; odd < 2; ++odd) {
        const float* own = scales + word / 8 * 2 + odd;
        const Vec scale = lane_numbers() < 8 ? splat(own[0]) : splat(own[2]);
        totals[odd] += scale * (term(odd) + term(odd + 2) + term(odd + 4) + term(odd + 6));
      }
    }
#pragma GCC unroll 2
    for (int at = 0; at < 8; at += lanes)
      totals[0] -= load(scales, 8 + at, 8) * load(run->sums, at, 8);
  }
  return sum_of(totals[0] + totals[1]);
}

template <class Block>
void multiply_few_by(const Matrix left, const Matrix right, const Matrix addend, const Matrix out,
                     const GemmShape extent) {
  for_each_vector(extent.columns, [&](int64_t column, int64_t count) {
    for (int64_t r = 0; r < extent.rows; ++r) {
      const auto* row = reinterpret_cast<const float*>(left.row(r));
      float dots[lanes] = {};
#pragma GCC unroll 1
      for (int64_t c = 0; c < count; ++c)
        dots[c] = dot(reinterpret_cast<const Block*>(right.row(column + c)), row, extent.depth);
      Vec totals = load(dots, 0);
      if (addend.data) totals += load(addend.row(r), addend.type, column, count);
      store(out.row(r), out.type, column, totals, count);
    }
  });
}

inline void multiply_few_blocks(const Matrix& left, const Matrix& right, const Matrix& addend,
                                const Matrix& out, const GemmShape& extent) {
  with_held_block(right.blocks.format, [&]<class Block>(BlockTag<Block>) {
    multiply_few_by<Block>(left, right, addend, out, extent);
  });
}

}  // namespace
}  // namespace conclave::cpu
