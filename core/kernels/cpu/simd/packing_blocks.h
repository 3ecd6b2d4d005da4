#pragma once

// Packs a quantised right operand. A few short runs of its rows are decoded at a time, and packed
// while they are in the L1 cache.

#include "core/kernels/cpu/simd/decoding.h"
#include "core/kernels/cpu/simd/packing.h"

namespace conclave::cpu {
namespace {

constexpr int64_t decoded_run = 256;  // whole blocks of any format, and whole panels

// Stored rows are columns. The depth is a multiple of 32, so it is whole vectors of words.
template <Type Precision>
void pack_blocks_along(const Matrix source, int64_t depth, int64_t columns, const Packed target) {
  alignas(cache_line) float runs[lanes][decoded_run];
  for (int64_t column = 0; column < round_up(columns, panel_width); column += lanes) {
    float* out = target.words + column / panel_width * target.panel_stride + column % panel_width;
    for (int64_t done = 0; done < depth; done += decoded_run) {
      const Matrix rest = source.from(done);
      const int64_t count = smaller(decoded_run, depth - done);
      for (int i = 0; i < lanes; ++i) {  // padding repeats the last column
        prefetch(rest.row(smaller(column + 2 * lanes + i, columns - 1)), rest.bytes_in(count));
        decode(rest, smaller(column + i, columns - 1), count, runs[i]);
      }
      for (int64_t word = 0; word < words_for<Precision>(count); word += lanes) {
        Vec block[lanes];
#pragma GCC unroll 16
        for (int i = 0; i < lanes; ++i) {
          block[i] = words_along<Precision>(reinterpret_cast<const char*>(runs[i]), Type::fp32,
                                            word, decoded_run);
        }
        transpose(block);
#pragma GCC unroll 16
        for (int i = 0; i < lanes; ++i, out += panel_width) store(out, 0, block[i]);
      }
    }
  }
}

// Stored rows are indexed by depth.
template <Type Precision>
void pack_blocks_across(const Matrix source, int64_t depth, int64_t columns, const Packed target) {
  constexpr int64_t parts = values_per_word(Precision);
  alignas(cache_line) float runs[parts][decoded_run] = {};
  for (int64_t word = 0; word < words_for<Precision>(depth); ++word) {
    float* out = target.words + word * panel_width;
    for (int64_t done = 0; done < columns; done += decoded_run) {
      const Matrix rest = source.from(0, done);
      const int64_t count = smaller(decoded_run, columns - done);
      for (int64_t part = 0, row = word * parts; part < parts; ++part, ++row) {
        prefetch(rest.row(smaller(row + 16, depth - 1)), rest.bytes_in(count));
        if (row < depth) {
          decode(rest, row, count, runs[part]);
        } else {
          std::memset(runs[part], 0, sizeof runs[part]);
        }
      }
      for (int64_t column = 0; column < count; column += panel_width, out += target.panel_stride) {
#pragma GCC unroll 4
        for (int at = 0; at < panel_width; at += lanes) {
          const Vec even = load(runs[0], column + at);
          store(out, at, parts == 1 ? even : interleave(even, load(runs[parts - 1], column + at)));
        }
      }
    }
  }
}

inline void pack_blocks(const Matrix& source, int64_t depth, int64_t columns,
                        const Packed& target) {
  const bool is_wide = target.precision == Type::fp32;
  const auto along = is_wide ? pack_blocks_along<Type::fp32> : pack_blocks_along<Type::bf16>;
  const auto across = is_wide ? pack_blocks_across<Type::fp32> : pack_blocks_across<Type::bf16>;
  (source.transposed ? along : across)(source, depth, columns, target);
}

}  // namespace
}  // namespace conclave::cpu
