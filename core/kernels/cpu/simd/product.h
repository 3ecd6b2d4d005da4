#pragma once

// The GEMM micro-kernel. The same register tile is used for every shape, so no code is generated
// per group size. Each output element is summed in depth order, whichever tile or thread has it.

#include "core/kernels/cpu/simd/exact.h"
#include "core/kernels/cpu/simd/packing.h"

namespace conclave::cpu {
namespace {

#ifdef CONCLAVE_MULTIPLIES_BF16
constexpr bool multiplies_bf16 = true;
#else
constexpr bool multiplies_bf16 = false;
#endif

CONCLAVE_PORTABLE Vec upper_values(Vec words) { return floats_of(bits_of(words) & 0xffff0000); }
CONCLAVE_PORTABLE Vec lower_values(Vec words) { return floats_of(bits_of(words) << 16); }

// sums += left·right, for one word of depth.
template <Type Precision, int Rows, int Vectors, class Left>
CONCLAVE_PORTABLE void accumulate(Vec (&sums)[Rows][Vectors], const Left& left,
                                  const float* right) {
  const auto pass = [&](auto factor_of, auto value_of, auto multiply_add) {
    Vec columns[Vectors];
#pragma GCC unroll 4
    for (int64_t v = 0; v < Vectors; ++v) columns[v] = value_of(load(right, v * lanes));
#pragma GCC unroll 16
    for (int64_t r = 0; r < Rows; ++r) {
      const Vec factor = factor_of(r);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add(sums[r][v], factor, columns[v]);
    }
  };
  const auto whole = [](Vec word) { return word; };
  const auto fused = [](Vec sum, Vec a, Vec b) { return sum + a * b; };
  if constexpr (Precision == Type::fp32) {
    pass([&](int64_t r) { return splat(left.word(r)); }, whole, fused);
  } else {
#ifdef CONCLAVE_MULTIPLIES_BF16
    pass([&](int64_t r) { return splat(left.word(r)); }, whole,
         [](Vec sum, Vec a, Vec b) { return add_pair_products(sum, a, b); });
#else
    pass([&](int64_t r) { return splat(left.upper(r)); },
         [](Vec words) { return upper_values(words); }, fused);
    pass([&](int64_t r) { return splat(left.lower(r)); },
         [](Vec words) { return lower_values(words); }, fused);
#endif
  }
}

// A tile's left operand as one pointer per row. Each row is contiguous in depth.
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

// A tile's left operand, packed as [word][tile_rows].
struct InterleavedRows {
  const float* words;

  [[nodiscard]] CONCLAVE_PORTABLE float word(int64_t row) const { return words[row]; }
  CONCLAVE_PORTABLE void advance() { words += tile_rows; }
};

// Without bf16 instructions, a tile's left operand is widened to fp32 once for all panels, since
// that would otherwise take a fifth of the vector units' time. Element (row, word) of each half is
// at row · RowStride + word · WordStride.
template <int RowStride, int WordStride>
struct WidenedRows {
  static constexpr int half = tile_rows * left_stride;

  const float* values;

  // Widens `count` words from `source`, to `target` and to `half` floats after it.
  CONCLAVE_PORTABLE static void widen_words(const float* source, int64_t count, float* target) {
    for_each_vector(count, [&](int64_t at, int64_t filled) {
      const Vec words = load(source, at, filled);
      store(target, at, upper_values(words));
      store(target, half + at, lower_values(words));
    });
  }

  [[nodiscard]] CONCLAVE_PORTABLE float upper(int64_t row) const { return values[row * RowStride]; }
  [[nodiscard]] CONCLAVE_PORTABLE float lower(int64_t row) const {
    return values[half + row * RowStride];
  }
  CONCLAVE_PORTABLE void advance() { values += WordStride; }
};

// Prefetches a range, a few cache lines for every `run` words that a tile multiplies. A burst would
// fill the queue of misses, and hold up the tile's own loads.
struct Lookahead {
  static constexpr int64_t run = 4;
  static constexpr int64_t most_lines = 8;

  CONCLAVE_PORTABLE Lookahead(const PrefetchRange& range, int64_t tiles, int64_t words)
      : range(range),
        lines(range.rows == 0
                  ? 0
                  : smaller(most_lines, ceil_div(range.rows * ceil_div(range.width, cache_line),
                                                 tiles * ceil_div(words, run)))) {}

  CONCLAVE_PORTABLE void fetch_some() {
    for (int64_t line = 0; line < lines && range.rows > 0; ++line) {
      __builtin_prefetch(range.first + done, 0, 2);
      done += cache_line;
      if (done < range.width) continue;
      range.first += range.stride;
      --range.rows;
      done = 0;
    }
  }

  PrefetchRange range;
  int64_t lines;
  int64_t done = 0;  // bytes of the first row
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

template <Type Precision, int Rows, int Vectors = tile_vectors, class Left>
[[gnu::noinline]] void multiply_tile(const Left& start, const Tile& tile, Lookahead& ahead) {
  Vec sums[Rows][Vectors] = {};
  Left left = start;
  const float* right = tile.right;
  const float* const end = right + tile.words * panel_width;

  // Every few words, it prefetches a row of the addend or output tile, and some of the lookahead
  // range. There is only one loop that accumulates, or GCC would copy the sums between registers.
  const char* wanted = tile.addend ? tile.addend : tile.out;
  const int64_t wanted_stride = tile.addend ? tile.addend_stride : tile.out_stride;
  const int64_t wanted_bytes =
      size_of(tile.addend ? tile.addend_type : tile.out_type) * Vectors * lanes;
  int64_t wanted_rows = Rows;
  while (right != end) {
    int64_t words = Lookahead::run;
    ahead.fetch_some();
    if (wanted_rows-- > 0) {
      for (int64_t at = 0; at < wanted_bytes; at += cache_line) __builtin_prefetch(wanted + at, 1);
      wanted += wanted_stride;
    } else if (ahead.range.rows == 0) {
      words = max_depth_words;
    }
    const float* const stop = right + smaller(words * panel_width, end - right);
    do {
      accumulate<Precision>(sums, left, right);
      left.advance();
      right += panel_width;
    } while (right != stop);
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
      for (int64_t v = 0; v < Vectors; ++v) {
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
  const bool is_whole = Vectors == tile_vectors && tile.rows >= Rows && tile.columns >= panel_width;
  if (is_whole && tile.out_type == Type::exact) {
    finish(Rows, panel_width, Type::exact, Type::exact);
  } else if (is_whole && tile.addend_type == Type::fp32 && tile.out_type == Type::fp32) {
    finish(Rows, panel_width, Type::fp32, Type::fp32);
  } else if (is_whole && tile.addend_type == Type::fp32) {
    finish(Rows, panel_width, Type::fp32, Type::bf16);
  } else {
    finish(tile.rows, tile.columns, tile.addend_type, tile.out_type);
  }
}

// The first tile of a product.
template <Type Precision>
CONCLAVE_PORTABLE Tile first_tile(const Packed& right, const Matrix& addend, const Matrix& out,
                                  const GemmShape& extent) {
  return {.right = right.words,
          .words = words_for<Precision>(extent.depth),
          .addend = static_cast<const char*>(addend.data),
          .out = static_cast<char*>(out.data),
          .addend_stride = addend.stride * size_of(addend.type),
          .out_stride = out.stride * size_of(out.type),
          .addend_type = addend.type,
          .out_type = out.type,
          .rows = extent.rows,
          .columns = extent.columns};
}

// Multiplies one tile's rows of the left operand, starting at `row`, by every panel.
template <Type Precision, class Left>
CONCLAVE_PORTABLE void multiply_strip(const Left& left, Tile tile, int64_t panel_stride,
                                      int64_t row, RowPrefetcher& upcoming, Lookahead& ahead) {
  tile.rows -= row;
  tile.out += row * tile.out_stride;
  if (tile.addend) tile.addend += row * tile.addend_stride;
  for (; tile.columns > 0; tile.columns -= panel_width) {
    upcoming.fetch_some();
    if (tile.columns <= lanes) {  // such as an adapter's rank
      multiply_tile<Precision, tile_rows, 1>(left, tile, ahead);
    } else if (tile.rows > tile_rows * 2 / 3) {
      multiply_tile<Precision, tile_rows>(left, tile, ahead);
    } else if (tile.rows > tile_rows / 3) {
      multiply_tile<Precision, tile_rows * 2 / 3>(left, tile, ahead);
    } else {
      multiply_tile<Precision, tile_rows / 3>(left, tile, ahead);
    }
    tile.right += panel_stride;
    tile.out += panel_width * size_of(tile.out_type);
    if (tile.addend) tile.addend += panel_width * size_of(tile.addend_type);
  }
}

template <Type Precision>
void multiply_transposed(const Matrix left, const Packed& right, const Matrix& addend,
                         const Matrix& out, const GemmShape extent, Lookahead& ahead) {
  const Tile tile = first_tile<Precision>(right, addend, out, extent);
  const int64_t tiles = group_rows / tile_rows * ceil_div(extent.columns, panel_width);
  alignas(cache_line) float strips[group_rows / tile_rows * strip_size];
  for (int64_t row = 0; row < extent.rows; row += group_rows) {
    (left.type == Type::fp32 ? pack_group<Precision, Type::fp32>
                             : pack_group<Precision, Type::bf16>)(left, row, extent, strips);
    const int64_t next = row + group_rows;
    RowPrefetcher upcoming{left,
                           0,
                           next < extent.rows ? extent.depth : 0,
                           next,
                           smaller(group_rows, extent.rows - next),
                           ceil_div(extent.depth, tiles)};
    for (int64_t r = 0; r < smaller(group_rows, extent.rows - row); r += tile_rows) {
      const float* strip = strips + r / tile_rows * strip_size;
      if constexpr (Precision == Type::bf16 && !multiplies_bf16) {
        using Widened = WidenedRows<1, tile_rows>;
        alignas(cache_line) float widened[2 * Widened::half];
        Widened::widen_words(strip, words_for<Precision>(extent.depth) * tile_rows, widened);
        multiply_strip<Precision>(Widened{widened}, tile, right.panel_stride, row + r, upcoming,
                                  ahead);
      } else {
        multiply_strip<Precision>(InterleavedRows{strip}, tile, right.panel_stride, row + r,
                                  upcoming, ahead);
      }
    }
  }
}

// Left rows that are already whole words of the right precision are read in place, without a copy.
template <Type Precision>
void multiply_block(const Matrix left, const Packed& right, const Matrix& addend, const Matrix& out,
                    const GemmShape extent, const PrefetchRange& range) {
  Lookahead ahead(range, ceil_div(extent.rows, tile_rows) * ceil_div(extent.columns, panel_width),
                  words_for<Precision>(extent.depth));
  if (left.transposed)
    return multiply_transposed<Precision>(left, right, addend, out, extent, ahead);
  const Tile tile = first_tile<Precision>(right, addend, out, extent);
  const bool in_place = left.type == Precision && extent.depth % values_per_word(Precision) == 0;
  const int64_t rows_per_tile = ceil_div(tile_rows, ceil_div(extent.columns, panel_width));
  alignas(cache_line) float converted[tile_rows][left_stride];
  // The hardware prefetches rows that follow each other with no gap.
  const int64_t prefetched_rows = !left.gather && left.stride == extent.depth ? 0 : extent.rows;
  for (int64_t row = 0; row < extent.rows; row += tile_rows) {
    ScatteredRows strip;
#pragma GCC unroll 6
    for (int64_t r = 0; r < tile_rows; ++r) {
      strip.rows[r] = left.row(smaller(row + r, extent.rows - 1));
    }
    for (int64_t r = 0; !in_place && r < tile_rows; ++r) {
      convert_row<Precision>(strip.rows[r], left.type, extent.depth, converted[r]);
      strip.rows[r] = reinterpret_cast<const char*>(converted[r]);
    }
    RowPrefetcher upcoming{left, row + tile_rows, smaller(prefetched_rows, row + 2 * tile_rows),
                           0,    extent.depth,    rows_per_tile};
    if constexpr (Precision == Type::bf16 && !multiplies_bf16) {
      using Widened = WidenedRows<left_stride, 1>;
      alignas(cache_line) float widened[2 * Widened::half];
      for (int64_t r = 0; r < tile_rows; ++r) {
        Widened::widen_words(reinterpret_cast<const float*>(strip.rows[r]),
                             words_for<Precision>(extent.depth), widened + r * left_stride);
      }
      multiply_strip<Precision>(Widened{widened}, tile, right.panel_stride, row, upcoming, ahead);
    } else {
      multiply_strip<Precision>(strip, tile, right.panel_stride, row, upcoming, ahead);
    }
  }
}

inline void multiply(const Matrix& left, const Packed& right, const Matrix& addend,
                     const Matrix& out, const GemmShape& extent, const PrefetchRange& ahead) {
  (right.precision == Type::fp32
       ? multiply_block<Type::fp32>
       : multiply_block<Type::bf16>)(left, right, addend, out, extent, ahead);
}

}  // namespace
}  // namespace conclave::cpu
