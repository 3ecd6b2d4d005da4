#pragma once

// The matrix product. One register tile serves every shape, so nothing is generated per group
// size, and an element's sum runs over depth in order whichever tile or thread it falls in.

#include "core/kernels/cpu/simd/exact.h"

namespace conclave::cpu {
namespace {

constexpr int tile_rows = 6;
constexpr int tile_vectors = lanes == 16 ? 4 : 2;
constexpr int panel_width = tile_vectors * lanes;
constexpr int left_stride = max_depth_words + 16;  // off a power of two, to spread the cache sets

// One vector of words from a stored row that runs along depth; `count` values remain in it.
template <Type Precision>
CONCLAVE_PORTABLE Vec words_along(const char* row, Type type, int64_t word, int64_t count) {
  if constexpr (Precision == Type::fp32) return load(row, type, word, count);
  if (type == Type::bf16) return read<Vec>(row + 4 * word, 2 * count);
  const Halves halves[2] = {narrow(load(row, type, 2 * word, count)),
                            narrow(load(row, type, 2 * word + lanes, count - lanes))};
  return read<Vec>(halves, sizeof halves);
}

// Word `word` of `count` neighbouring lines, from storage whose rows are steps in depth.
template <Type Precision>
CONCLAVE_PORTABLE Vec words_across(const Matrix& source, int64_t depth, int64_t word, int64_t line,
                                   int64_t count) {
  if constexpr (Precision == Type::fp32) return load(source.row(word), source.type, line, count);
  const auto upper_halves = [&](int64_t row) {
    const Vec values = load(source.row(row), source.type, line, count);
    return source.type == Type::bf16 ? bits_of(values) : round_to_bf16(values) & 0xffff0000;
  };
  const Bits even = upper_halves(2 * word) >> 16;
  return floats_of(2 * word + 1 < depth ? even | upper_halves(2 * word + 1) : even);
}

template <Type Precision>
CONCLAVE_PORTABLE int64_t words_for(int64_t depth) {
  return ceil_div(depth, values_per_word(Precision));
}

template <Type Precision>
void pack_right(const Matrix source, int64_t depth, int64_t columns, const Packed target) {
  const int64_t words = words_for<Precision>(depth);
  const int64_t padded = round_up(columns, panel_width);
  const auto slot = [&](int64_t word, int64_t column) {
    return target.words + column / panel_width * target.panel_stride + word * panel_width +
           column % panel_width;
  };
  if (!source.transposed) {
    for (int64_t word = 0; word < words; ++word) {
      for (int64_t part = 0; part < values_per_word(Precision); ++part) {
        const int64_t ahead = (word + 4) * values_per_word(Precision) + part;
        prefetch(source.row(smaller(ahead, depth - 1)), columns * size_of(source.type));
      }
      for (int64_t column = 0; column < padded; column += lanes) {
        store(slot(word, column), 0,
              words_across<Precision>(source, depth, word, column, columns - column));
      }
    }
    return;
  }
  for (int64_t column = 0; column < padded; column += lanes) {
    const char* rows[lanes];  // padding repeats the last column; its results are never stored
    for (int i = 0; i < lanes; ++i) rows[i] = source.row(smaller(column + i, columns - 1));
    for (int64_t word = 0; word < words; word += lanes) {
      const int64_t remaining = depth - word * values_per_word(Precision);
      // The next rows are fetched in the order of memory, a share for each block of these.
      const int64_t blocks = ceil_div(words, lanes);
      for (int64_t i = word / blocks; i < (word + lanes) / blocks; ++i) {
        prefetch(source.row(smaller(column + lanes + i, columns - 1)),
                 depth * size_of(source.type));
      }
      Vec block[lanes];
#pragma GCC unroll 16
      for (int i = 0; i < lanes; ++i) {
        block[i] = words_along<Precision>(rows[i], source.type, word, remaining);
      }
      transpose(block);
      float* out = slot(word, column);
#pragma GCC unroll 16
      for (int64_t i = 0; i < lanes; ++i) {
        if (word + i < words) store(out, i * panel_width, block[i]);
      }
    }
  }
}

// sums += left x right for one step in depth.
template <Type Precision, int Rows, class Left>
CONCLAVE_PORTABLE void accumulate(Vec (&sums)[Rows][tile_vectors], const Left& left,
                                  const float* right) {
  const auto pass = [&](auto value_of, auto multiply_add) {
    Vec columns[tile_vectors];
#pragma GCC unroll 4
    for (int64_t v = 0; v < tile_vectors; ++v) columns[v] = value_of(load(right, v * lanes));
#pragma GCC unroll 16
    for (int64_t r = 0; r < Rows; ++r) {
      const Vec factor = value_of(splat(left.word(r)));
#pragma GCC unroll 4
      for (int v = 0; v < tile_vectors; ++v) {
        sums[r][v] = multiply_add(sums[r][v], factor, columns[v]);
      }
    }
  };
  const auto whole = [](Vec word) { return word; };
  const auto fused = [](Vec sum, Vec a, Vec b) { return sum + a * b; };
  if constexpr (Precision == Type::fp32) {
    pass(whole, fused);
  } else {
#ifdef __AVX512BF16__
    pass(whole, [](Vec sum, Vec a, Vec b) {
      return _mm512_dpbf16_ps(sum, __builtin_bit_cast(__m512bh, a),
                              __builtin_bit_cast(__m512bh, b));
    });
#else
    pass([](Vec word) { return floats_of(bits_of(word) & 0xffff0000); }, fused);
    pass([](Vec word) { return floats_of(bits_of(word) << 16); }, fused);
#endif
  }
}

// A tile's left operand, as rows that run along depth, wherever each of them is.
struct ScatteredRows {
  const char* rows[tile_rows];
  int64_t offset = 0;

  [[nodiscard]] CONCLAVE_PORTABLE float word(int64_t row) const {
    float value;
    std::memcpy(&value, rows[row] + offset, sizeof value);
    return value;
  }
  CONCLAVE_PORTABLE void advance() { offset += sizeof(float); }
};

// The same, as [word][tile_rows].
struct InterleavedRows {
  const float* words;

  [[nodiscard]] CONCLAVE_PORTABLE float word(int64_t row) const { return words[row]; }
  CONCLAVE_PORTABLE void advance() { words += tile_rows; }
};

// Stored rows that will be needed next. A few are asked for before each tile, so that they arrive
// while it is being multiplied.
struct Upcoming {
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

struct Tile {
  const float* right;
  int64_t words;
  const char* addend;  // may be null
  char* out;
  int64_t addend_stride;  // bytes
  int64_t out_stride;     // bytes
  Type addend_type;
  Type out_type;
  int64_t rows;
  int64_t columns;
};

template <Type Precision, int Rows, class Left>
[[gnu::noinline]] void multiply_tile(const Left& start, const Tile& tile) {
  Vec sums[Rows][tile_vectors] = {};
  Left left = start;
  const float* right = tile.right;
  const float* const end = right + tile.words * panel_width;

  // The destination is fetched a line at a time while the sums build up.
  const char* wanted = tile.addend ? tile.addend : tile.out;
  const int64_t wanted_stride = tile.addend ? tile.addend_stride : tile.out_stride;
  constexpr int64_t lines = panel_width * sizeof(float) / cache_line + (lanes == 4);
  if (tile.words >= Rows * lines * 2) {
    for (int r = 0; r < Rows; ++r, wanted += wanted_stride) {
#pragma GCC unroll 1
      for (int64_t line = 0; line < lines; ++line) {
        __builtin_prefetch(wanted + line * cache_line, 1);
#pragma GCC unroll 2
        for (int i = 0; i < 2; ++i, left.advance(), right += panel_width) {
          accumulate<Precision>(sums, left, right);
        }
      }
    }
  }
#pragma GCC unroll 2
  for (; right != end; left.advance(), right += panel_width) {
    accumulate<Precision>(sums, left, right);
  }

  const auto finish = [&](int64_t rows, int64_t columns, Type addend_type,
                          Type out_type) __attribute__((always_inline)) {
    const char* addend = tile.addend;
    char* out = tile.out;
    const int64_t addend_stride = tile.addend_stride;
    const int64_t out_stride = tile.out_stride;
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r) {
      if (r >= rows) break;
#pragma GCC unroll 4
      for (int64_t v = 0; v < tile_vectors; ++v) {
        const int64_t count = columns - v * lanes;
        Vec value = sums[r][v];
        if (out_type == Type::exact) {
          add_exactly(out + r * out_stride, v * lanes, value, count);
          continue;
        }
        if (addend) value += load(addend + r * addend_stride, addend_type, v * lanes, count);
        store(out + r * out_stride, out_type, v * lanes, value, count);
      }
    }
  };
  if (tile.rows >= Rows && tile.columns >= panel_width && tile.addend_type == Type::fp32 &&
      tile.out_type == Type::fp32) {
    finish(Rows, panel_width, Type::fp32, Type::fp32);
  } else {
    finish(tile.rows, tile.columns, tile.addend_type, tile.out_type);
  }
}

// Multiplies one tile's rows of the left operand, starting at `row`, by every panel.
template <Type Precision, class Left>
void multiply_strip(const Left& left, const Packed& right, const Matrix& addend, const Matrix& out,
                    int64_t row, const Extent& extent, Upcoming& upcoming) {
  Tile tile{.right = right.words,
            .words = words_for<Precision>(extent.depth),
            .addend = addend.data ? addend.row(row) : nullptr,
            .out = out.row(row),
            .addend_stride = addend.stride * size_of(addend.type),
            .out_stride = out.stride * size_of(out.type),
            .addend_type = addend.type,
            .out_type = out.type,
            .rows = extent.rows - row,
            .columns = extent.columns};
  for (; tile.columns > 0; tile.columns -= panel_width) {
    upcoming.fetch_some();
    if (tile.rows > tile_rows * 2 / 3) {
      multiply_tile<Precision, tile_rows>(left, tile);
    } else if (tile.rows > tile_rows / 3) {
      multiply_tile<Precision, tile_rows * 2 / 3>(left, tile);
    } else {
      multiply_tile<Precision, tile_rows / 3>(left, tile);
    }
    tile.right += right.panel_stride;
    tile.out += panel_width * size_of(out.type);
    if (tile.addend) tile.addend += panel_width * size_of(addend.type);
  }
}

constexpr int group_rows = 48;  // of a transposed left operand: whole tiles and whole cache lines
constexpr int strip_size = max_depth_words * tile_rows + 16;

// Packs a group of rows as strips of [word][tile_rows], each small enough for the first-level
// cache.
template <Type Precision>
CONCLAVE_PORTABLE void pack_group(const Matrix& left, int64_t row, const Extent& extent,
                                  float* strips) {
  constexpr int batch = 8;
  const int64_t words = words_for<Precision>(extent.depth);
  const int64_t rows = extent.rows - row;
  alignas(cache_line) float staged[batch + 1][group_rows];
  for (int64_t first = 0; first < words; first += batch) {
    const int64_t count = smaller(batch, words - first);
    for (int64_t i = 0; i < count; ++i) {
#pragma GCC unroll 6
      for (int64_t line = 0; line < group_rows; line += lanes) {
        store(staged[i], line,
              words_across<Precision>(left, extent.depth, first + i, row + line, rows - line));
      }
    }
    for (int64_t i = 0; i < count; ++i) {
#pragma GCC unroll 8
      for (int strip = 0; strip < group_rows / tile_rows; ++strip) {
        // One 32-byte move. The next word overwrites what it copies too many.
        std::memcpy(strips + strip * strip_size + (first + i) * tile_rows,
                    &staged[0][0] + i * group_rows + strip * tile_rows, 8 * sizeof(float));
      }
    }
  }
}

template <Type Precision>
void multiply_transposed(const Matrix left, const Packed& right, const Matrix& addend,
                         const Matrix& out, const Extent extent) {
  const int64_t tiles = group_rows / tile_rows * ceil_div(extent.columns, panel_width);
  alignas(cache_line) float strips[group_rows / tile_rows * strip_size];
  for (int64_t row = 0; row < extent.rows; row += group_rows) {
    pack_group<Precision>(left, row, extent, strips);
    const int64_t next = row + group_rows;
    Upcoming upcoming{left,
                      0,
                      next < extent.rows ? extent.depth : 0,
                      next,
                      smaller(group_rows, extent.rows - next),
                      ceil_div(extent.depth, tiles)};
    for (int64_t r = 0; r < smaller(group_rows, extent.rows - row); r += tile_rows) {
      multiply_strip<Precision>(InterleavedRows{strips + r / tile_rows * strip_size}, right, addend,
                                out, row + r, extent, upcoming);
    }
  }
}

// Rows that already consist of whole words are read where they are.
template <Type Precision>
void multiply_block(const Matrix left, const Packed& right, const Matrix& addend, const Matrix& out,
                    const Extent extent) {
  if (left.transposed) return multiply_transposed<Precision>(left, right, addend, out, extent);
  const int64_t words = words_for<Precision>(extent.depth);
  const bool in_place = left.type == Precision && extent.depth % values_per_word(Precision) == 0;
  const int64_t rows_per_tile = ceil_div(tile_rows, ceil_div(extent.columns, panel_width));
  alignas(cache_line) float converted[tile_rows][left_stride];
  for (int64_t row = 0; row < extent.rows; row += tile_rows) {
    ScatteredRows strip;
    for (int64_t r = 0; r < tile_rows; ++r) {
      const char* source = left.row(smaller(row + r, extent.rows - 1));
      strip.rows[r] = in_place ? source : reinterpret_cast<const char*>(converted[r]);
      for (int64_t word = 0; !in_place && word < words; word += lanes) {
        const int64_t remaining = extent.depth - word * values_per_word(Precision);
        store(converted[r], word, words_along<Precision>(source, left.type, word, remaining));
      }
    }
    Upcoming upcoming{left, row + tile_rows, smaller(extent.rows, row + 2 * tile_rows),
                      0,    extent.depth,    rows_per_tile};
    multiply_strip<Precision>(strip, right, addend, out, row, extent, upcoming);
  }
}

inline void pack(const Matrix& source, int64_t depth, int64_t columns, const Packed& target) {
  (target.precision == Type::fp32 ? pack_right<Type::fp32>
                                  : pack_right<Type::bf16>)(source, depth, columns, target);
}

inline void multiply(const Matrix& left, const Packed& right, const Matrix& addend,
                     const Matrix& out, const Extent& extent) {
  (right.precision == Type::fp32 ? multiply_block<Type::fp32>
                                 : multiply_block<Type::bf16>)(left, right, addend, out, extent);
}

}  // namespace
}  // namespace conclave::cpu
