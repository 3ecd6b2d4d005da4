#pragma once

// The products that give the gradients of the experts' weights and adapters. Their K is the slots.

#include "core/kernels/tile/tile.h"
#include "core/kernels/warp/gradient.h"

namespace conclave::tile {

// A matrix with a row for each slot.
struct SlotRows {
  const Bf16* rows;       // [any, width]
  const int32_t* gather;  // the row of each slot, or null if they are sorted already
  int32_t width;
};

// grad[group] += left[its slots]ᵀ·right[its slots], from the fp32 accumulators. A group with no
// slots has no tiles.
template <bool IsTransposed>
struct SumOverSlots : Groups {
  static constexpr bool a_is_k_major = false;
  static constexpr bool b_is_k_major = false;
  static constexpr bool is_staged = false;
  static constexpr bool takes_adapter = false;

  SlotRows left;
  SlotRows right;       // its width is a multiple of 8
  warp::Gradient grad;  // [groups, left.width, right.width], or transposed; never padded

  [[nodiscard]] CONCLAVE_PORTABLE Grid grid(int32_t size) const {
    return {size > 0 ? count_of(left.width, tile_rows) : 0, count_of(right.width, tile_columns)};
  }

  [[nodiscard]] CONCLAVE_PORTABLE static int32_t depth(const Tile& tile) {
    return tile.end - tile.begin;
  }

  [[nodiscard]] CONCLAVE_PORTABLE Window a(const Tile& tile) const {
    return {left.rows, padded(left.width), tile.begin, tile.end, tile.row * tile_rows, left.gather};
  }

  [[nodiscard]] CONCLAVE_PORTABLE Window b(const Tile& tile) const {
    return {right.rows,  right.width, tile.begin, tile.end, tile.column * tile_columns,
            right.gather};
  }

  template <class Fetch>
  CONCLAVE_PORTABLE void prefetch(const Tile& tile, int thread, Fetch fetch) const {
    if constexpr (IsTransposed) {
      if (thread < columns_left(tile)) fetch(grad.address(index_of(tile, 0, thread)));
    } else {
      const int line = grad.is_exact ? 16 : 32;  // elements in 128 bytes
      const int row = thread / 2;
      for (int column = thread % 2 * line; column < tile_columns; column += 2 * line) {
        if (row >= rows_left(tile) || column >= columns_left(tile)) return;
        fetch(grad.address(index_of(tile, row, column)));
      }
    }
  }

  template <int Count, class PairAt>
  CONCLAVE_PORTABLE void add(const Tile& tile, PairAt pair_at) const {
    if (grad.is_exact) return add_as<double, Count, 4>(tile, pair_at);
    add_as<float, Count, IsTransposed ? 8 : 16>(tile, pair_at);
  }

 private:
  // From the tile's corner to the edges of the matrix.
  [[nodiscard]] CONCLAVE_PORTABLE int32_t rows_left(const Tile& tile) const {
    return left.width - tile.row * tile_rows;
  }
  [[nodiscard]] CONCLAVE_PORTABLE int32_t columns_left(const Tile& tile) const {
    return right.width - tile.column * tile_columns;
  }

  // How far apart in `grad` two elements of C are.
  template <class Index>
  [[nodiscard]] CONCLAVE_PORTABLE Index distance(Index rows, Index columns) const {
    return IsTransposed ? columns * left.width + rows : rows * right.width + columns;
  }

  [[nodiscard]] CONCLAVE_PORTABLE int64_t index_of(const Tile& tile, int row, int column) const {
    return int64_t{tile.group} * left.width * right.width +
           distance<int64_t>(tile.row * tile_rows + row, tile.column * tile_columns + column);
  }

  // Unless it is transposed, a Pair's two sums are neighbours in memory, and one access moves both.

  template <class Sum>
  CONCLAVE_PORTABLE warp::TwoSums<Sum> load(const Sum* first) const {
    if constexpr (IsTransposed) return {first[0], first[left.width]};
    return *reinterpret_cast<const warp::TwoSums<Sum>*>(first);
  }

  template <class Sum>
  CONCLAVE_PORTABLE void store(Sum* first, const warp::TwoSums<Sum>& sums) const {
    if constexpr (IsTransposed) {
      first[0] = sums.first;
      first[left.width] = sums.second;
    } else {
      *reinterpret_cast<warp::TwoSums<Sum>*>(first) = sums;
    }
  }

  // It loads `Batch` pairs before it stores any, so that their loads overlap. Places are taken from
  // the thread's first pair, which on a GPU makes them constants.
  template <class Sum, int Count, int Batch, class PairAt>
  CONCLAVE_PORTABLE void add_as(const Tile& tile, PairAt pair_at) const {
    const Pair origin = pair_at(0);
    Sum* start = static_cast<Sum*>(grad.data) + index_of(tile, origin.row, origin.column);
    const int32_t rows = rows_left(tile) - origin.row;
    const int32_t columns = columns_left(tile) - origin.column;
    const auto with_target = [&](int i, auto body) {
      const Pair pair = pair_at(i);
      const int row = pair.row - origin.row;
      const int column = pair.column - origin.column;
      if (row < rows && column < columns) body(start + distance(row, column), pair);
    };
    CONCLAVE_UNROLL
    for (int first = 0; first < Count; first += Batch) {
      warp::TwoSums<Sum> sums[Batch]{};
      CONCLAVE_UNROLL
      for (int i = 0; i < Batch; ++i) {
        with_target(first + i, [&](const Sum* target, const Pair&) { sums[i] = load(target); });
      }
      CONCLAVE_UNROLL
      for (int i = 0; i < Batch; ++i) {
        with_target(first + i, [&](Sum* target, const Pair& pair) {
          store<Sum>(target, {warp::added(sums[i].first, pair.first),
                              warp::added(sums[i].second, pair.second)});
        });
      }
    }
  }
};

using WeightGradient = SumOverSlots<false>;
// For an adapter's B, [out, rank]. With the rank along a tile's shorter side, it takes half the
// tiles, and the rank may be odd.
using TransposedGradient = SumOverSlots<true>;

}  // namespace conclave::tile
