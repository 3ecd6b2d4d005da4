#pragma once

// Packs a GEMM's operands into the order in which its tiles read them. matrix.h defines a word.

#include "core/kernels/cpu/simd/vector.h"

namespace conclave::cpu {
namespace {

constexpr int tile_rows = 6;
constexpr int tile_vectors = registers / 8;
constexpr int panel_width = tile_vectors * lanes;
constexpr int left_stride = max_depth_words + 16;  // not a power of two, to avoid cache conflicts

// Loads one vector of words from a stored row that is contiguous in depth. `count` is the number of
// values left in the row.
template <Type Precision>
CONCLAVE_PORTABLE Vec words_along(const char* row, Type type, int64_t word, int64_t count) {
  if constexpr (Precision == Type::fp32) return load(row, type, word, count);
  if (type == Type::bf16) return read<Vec>(row + 4 * word, 2 * count);
  return narrow(load(row, type, 2 * word, count), load(row, type, 2 * word + lanes, count - lanes));
}

// Reads one word of depth from a matrix whose stored rows are indexed by depth. A bf16 word
// interleaves two stored rows.
template <Type Precision, Type Stored>
struct DepthMajorReader {
  const char* even;
  const char* odd;
  Bits kept;  // a mask that zeroes the upper half of the last word if the depth is odd

  CONCLAVE_PORTABLE DepthMajorReader(const Matrix& source, int64_t depth, int64_t word)
      : even(source.row(word * values_per_word(Precision))),
        odd(source.row(smaller(depth - 1, 2 * word + 1))),
        kept(Bits{} + (2 * word + 1 < depth ? 0xffffffff : 0xffff)) {}

  // Returns the words of `count` consecutive stored columns, starting at `line`.
  [[nodiscard]] CONCLAVE_PORTABLE Vec words(int64_t line, int64_t count) const {
    if constexpr (Precision == Type::fp32) return load(even, Stored, line, count);
    const Vec pairs = Stored == Type::bf16 ? interleave(read<Halves>(even + 2 * line, 2 * count),
                                                        read<Halves>(odd + 2 * line, 2 * count))
                                           : interleave(load(even, Stored, line, count),
                                                        load(odd, Stored, line, count));
    return floats_of(bits_of(pairs) & kept);
  }
};

template <Type Precision>
CONCLAVE_PORTABLE int64_t words_for(int64_t depth) {
  return ceil_div(depth, values_per_word(Precision));
}

// Stored rows to prefetch. A few are requested before each tile, so that they load while that tile
// is computed.
struct RowPrefetcher {
  const Matrix& matrix;
  int64_t row;
  int64_t end;
  int64_t first_column;
  int64_t columns;
  int64_t rows_per_tile;

  CONCLAVE_PORTABLE void fetch_some() {
    for (const int64_t stop = smaller(end, row + rows_per_tile); row < stop; ++row) {
      prefetch(matrix.row(row) + first_column * size_of(matrix.type),
               columns * size_of(matrix.type));
    }
  }
};

template <Type Precision, Type Stored>
void pack_across(const Matrix source, int64_t depth, int64_t columns, const Packed target) {
  for (int64_t word = 0; word < words_for<Precision>(depth); ++word) {
    for (int64_t part = 0; part < values_per_word(Precision); ++part) {
      const int64_t ahead = (word + 8) * values_per_word(Precision) + part;
      prefetch(source.row(smaller(ahead, depth - 1)), columns * size_of(Stored));
    }
    const DepthMajorReader<Precision, Stored> step(source, depth, word);
    float* out = target.words + word * panel_width;
    for (int64_t column = 0; column < columns; column += panel_width, out += target.panel_stride) {
      const auto fill = [&](int64_t count) __attribute__((always_inline)) {
#pragma GCC unroll 4
        for (int at = 0; at < panel_width; at += lanes)
          store(out, at, step.words(column + at, count - at));
      };
      columns - column >= panel_width ? fill(panel_width) : fill(columns - column);
    }
  }
}

template <Type Precision, Type Stored>
void pack_right(const Matrix source, int64_t depth, int64_t columns, const Packed target) {
  if (!source.transposed) return pack_across<Precision, Stored>(source, depth, columns, target);
  const int64_t words = words_for<Precision>(depth);
  const int64_t rows_per_block = ceil_div(lanes, ceil_div(words, lanes));
  for (int64_t column = 0; column < round_up(columns, panel_width); column += lanes) {
    const char* rows[lanes];  // padding repeats the last column; its results are never stored
    for (int i = 0; i < lanes; ++i) rows[i] = source.row(smaller(column + i, columns - 1));
    // Prefetch the next `lanes` stored rows in memory order, a few per transposed block.
    RowPrefetcher upcoming{source, column + lanes, smaller(columns, column + 2 * lanes),
                           0,      depth,          rows_per_block};
    float* out = target.words + column / panel_width * target.panel_stride + column % panel_width;
    for (int64_t word = 0; word < words; word += lanes) {
      upcoming.fetch_some();
      const auto move = [&](int64_t values) __attribute__((always_inline)) {
        Vec block[lanes];
#pragma GCC unroll 16
        for (int i = 0; i < lanes; ++i)
          block[i] = words_along<Precision>(rows[i], Stored, word, values);
        transpose(block);
#pragma GCC unroll 16
        for (int64_t i = 0; i < lanes; ++i) {
          if (i * values_per_word(Precision) < values)
            store(out, (word + i) * panel_width, block[i]);
        }
      };
      constexpr int64_t whole = lanes * values_per_word(Precision);
      const int64_t remaining = depth - word * values_per_word(Precision);
      remaining >= whole ? move(whole) : move(remaining);
    }
  }
}

inline void pack(const Matrix& source, int64_t depth, int64_t columns, const Packed& target) {
  constexpr Type wide = Type::fp32;
  constexpr Type half = Type::bf16;
  const auto to_fp32 = source.type == wide ? pack_right<wide, wide> : pack_right<wide, half>;
  const auto to_bf16 = source.type == wide ? pack_right<half, wide> : pack_right<half, half>;
  (target.precision == wide ? to_fp32 : to_bf16)(source, depth, columns, target);
}

// The rows of a transposed left operand that are packed at once: whole tiles and whole cache lines.
constexpr int group_rows = 48;
constexpr int strip_size = max_depth_words * tile_rows + 16;

// Packs `group_rows` rows of a transposed left operand into strips of [word][tile_rows]. A strip
// fits in the L1 cache.
template <Type Precision, Type Stored>
void pack_group(const Matrix left, int64_t row, const GemmShape extent, float* strips) {
  constexpr int batch = 8;
  const int64_t words = words_for<Precision>(extent.depth);
  const int64_t rows = extent.rows - row;
  alignas(cache_line) float staged[batch + 1][group_rows];
  for (int64_t first = 0; first < words; first += batch) {
    const int64_t count = smaller(batch, words - first);
    for (int64_t i = 0; i < count; ++i) {
      const DepthMajorReader<Precision, Stored> step(left, extent.depth, first + i);
      const auto fill = [&](int64_t lines) __attribute__((always_inline)) {
#pragma GCC unroll 6
        for (int64_t line = 0; line < group_rows; line += lanes) {
          store(staged[i], line, step.words(row + line, lines - line));
        }
      };
      rows >= group_rows ? fill(group_rows) : fill(rows);
    }
    for (int64_t i = 0; i < count; ++i) {
#pragma GCC unroll 8
      for (int strip = 0; strip < group_rows / tile_rows; ++strip) {
        // Copies 8 floats, not tile_rows, to use one 32-byte move. The next word overwrites the
        // excess.
        std::memcpy(strips + strip * strip_size + (first + i) * tile_rows,
                    &staged[0][0] + i * group_rows + strip * tile_rows, 8 * sizeof(float));
      }
    }
  }
}

template <Type Precision>
CONCLAVE_PORTABLE void convert_row(const char* source, Type type, int64_t depth, float* words) {
  constexpr int64_t whole = lanes * values_per_word(Precision);
  int64_t word = 0;
  for (; depth >= whole; depth -= whole, word += lanes)
    store(words, word, words_along<Precision>(source, type, word, whole));
  if (depth > 0) store(words, word, words_along<Precision>(source, type, word, depth));
}

}  // namespace
}  // namespace conclave::cpu
