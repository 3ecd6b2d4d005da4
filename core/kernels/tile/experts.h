#pragma once

// The six products of an MoE layer's experts. Rows are gathered as they are loaded, and the
// activation and its backward pass run in epilogues, so nothing else passes over the activations.

#include "core/kernels/tile/tile.h"
#include "core/kernels/warp/experts.h"
#include "core/kernels/warp/gradient.h"

namespace conclave::tile {

// Eight columns of a group's bias, [groups, width], or zeros if there is none.
CONCLAVE_PORTABLE Pack bias_at(const Bf16* bias, const Tile& tile, int32_t width, int32_t column) {
  return bias ? Array(bias, true).load_aligned(int64_t{tile.group} * width + column) : Pack{};
}

// C, plus any bias: the down projection, and the gradient of the up projection's input.
template <bool IsKMajor>
struct Project : RowProduct {
  static constexpr bool b_is_k_major = IsKMajor;

  Bf16* result;                  // [slots, out]
  const Bf16* bias = nullptr;    // [groups, out]
  const float* gates = nullptr;  // [slots]: the factors on the bias

  [[nodiscard]] CONCLAVE_PORTABLE Window b(const Tile& tile) const {
    return weights_of(tile, IsKMajor);
  }

  template <class Lanes>
  CONCLAVE_PORTABLE void finish(const Tile& tile, int first_row, const Bf16* c, Lanes lanes) const {
    const int at = lanes.index() * pack_size;
    const int32_t column = tile.column * tile_columns + at;
    if (column >= out) return;
    const Pack offset = bias_at(bias, tile, out, column);
    const Array staged(c, true);
    CONCLAVE_UNROLL
    for (int row = 0; row < rows_per_warp; ++row) {
      const int64_t slot = first_slot(tile) + first_row + row;
      if (slot >= tile.end) continue;
      const int from = row * staged_stride + at;
      if (bias) {
        Array(result, true)
            .store_aligned(slot * out + column, staged.load_aligned(from) + offset * gates[slot]);
      } else {
        Array(result, true).copy_aligned(slot * out + column, staged, from);
      }
    }
  }
};

using Down = Project<true>;
using UpBackward = Project<false>;

// What the two products with an activation share. For both, `out` is the experts' width, F.
struct ActivatedProduct : RowProduct {
  Activation activation;
  const float* gates;  // [slots]
  Bf16* hidden;        // [slots, F], or [slots, 2F] if gated: the activation's input
  Bf16* work;          // [slots, F]: gate · activation(hidden)

  [[nodiscard]] CONCLAVE_PORTABLE bool is_gated() const { return conclave::is_gated(activation); }

  // Calls body(activation) with a constant, so that no element has to branch on it.
  template <class Body>
  CONCLAVE_PORTABLE void with_activation(Body body) const {
    if (activation == Activation::swiglu) return body(Constant<Activation::swiglu>());
    if (activation == Activation::clamped_swiglu)
      return body(Constant<Activation::clamped_swiglu>());
    if (activation == Activation::gelu) return body(Constant<Activation::gelu>());
    body(Constant<Activation::relu>());
  }

  template <Activation Value>
  struct Constant {
    static constexpr Activation value = Value;
  };
};

// The up projection of gathered rows. It writes `hidden` and `work`. If gated, a tile has 128
// columns of the gate projection, and beside them the same 128 of the other half.
struct Up : ActivatedProduct {
  static constexpr bool b_is_k_major = true;
  static constexpr int half = tile_columns / 2;

  const Bf16* bias;  // [groups, the width of `hidden`], or null

  [[nodiscard]] CONCLAVE_PORTABLE Grid grid(int32_t size) const {
    return {count_of(size, tile_rows), count_of(out, is_gated() ? half : tile_columns)};
  }

  [[nodiscard]] CONCLAVE_PORTABLE Window b(const Tile& tile) const {
    if (!is_gated()) return weights_of(tile, true);
    const Bf16* own = weights + int64_t{tile.group} * 2 * out * in;
    return {own, in, tile.column * half, out, 0, nullptr, out};
  }

  template <class Lanes>
  CONCLAVE_PORTABLE void finish(const Tile& tile, int first_row, const Bf16* c, Lanes lanes) const {
    with_activation([&](auto constant) {
      constexpr Activation kind = decltype(constant)::value;
      constexpr int halves = conclave::is_gated(kind) ? 2 : 1;  // also the rows done at a time
      const int at = lanes.index() % (32 / halves) * pack_size;
      const int32_t column = tile.column * (tile_columns / halves) + at;
      if (column >= out) return;
      const int32_t first = first_slot(tile) + first_row;
      const Array staged(c, true);
      Pack offsets[halves];
      CONCLAVE_UNROLL
      for (int part = 0; part < halves; ++part) {
        offsets[part] = bias_at(bias, tile, halves * out, part * out + column);
      }
      CONCLAVE_NO_UNROLL
      for (int top = lanes.index() / (32 / halves); top < rows_per_warp;
           top += batch_rows * halves) {
        float gate[batch_rows];
        CONCLAVE_UNROLL
        for (int i = 0; i < batch_rows; ++i) {
          gate[i] = first + top + i * halves < tile.end ? gates[first + top + i * halves] : 0;
        }
        CONCLAVE_UNROLL
        for (int i = 0; i < batch_rows; ++i) {
          const int64_t slot = first + top + i * halves;
          if (slot >= tile.end) continue;
          const int from = (top + i * halves) * staged_stride + at;
          Pack inputs[halves];
          CONCLAVE_UNROLL
          for (int part = 0; part < halves; ++part) {
            inputs[part] = staged.load_aligned(from + part * half) + offsets[part];
            Array(hidden, true).store_aligned((slot * halves + part) * out + column, inputs[part]);
          }
          const Pack y = warp::activate(kind, inputs[0], inputs[halves - 1], gate[i]);
          Array(work, true).store_aligned(slot * out + column, y);
        }
      }
    });
  }
};

// C is the gathered output gradient times the down projection, and so the gradient of `work`. The
// epilogue overwrites `hidden` with its gradient, recomputes `work`, and writes this tile's term of
// each gate's gradient.
struct DownBackward : ActivatedProduct {
  static constexpr bool b_is_k_major = false;

  float* d_gate_terms;  // [slots, the grid's columns]

  [[nodiscard]] CONCLAVE_PORTABLE Window b(const Tile& tile) const {
    return weights_of(tile, false);
  }

  template <class Fetch>
  CONCLAVE_PORTABLE void prefetch(const Tile& tile, int thread, Fetch fetch) const {
    const int64_t slot = first_slot(tile) + thread / 2;
    const int halves = is_gated() ? 2 : 1;
    if (slot >= tile.end || thread % 2 >= halves) return;
    for (int at = 0; at < tile_columns; at += 64) {
      const int32_t column = tile.column * tile_columns + at;
      if (column < out) fetch(hidden + (slot * halves + thread % 2) * out + column);
    }
  }

  template <class Lanes>
  CONCLAVE_PORTABLE void finish(const Tile& tile, int first_row, const Bf16* c, Lanes lanes) const {
    with_activation([&](auto constant) {
      constexpr Activation kind = decltype(constant)::value;
      constexpr int halves = conclave::is_gated(kind) ? 2 : 1;
      const int at = lanes.index() * pack_size;
      const int32_t column = tile.column * tile_columns + at;
      const int32_t first = first_slot(tile) + first_row;
      const Array saved(hidden, true);
      CONCLAVE_NO_UNROLL
      for (int top = 0; top < rows_per_warp && first + top < tile.end; top += batch_rows) {
        float gate[batch_rows]{};
        Pack inputs[batch_rows][halves]{};
        CONCLAVE_UNROLL
        for (int i = 0; i < batch_rows; ++i) {
          const int64_t slot = first + top + i;
          if (slot >= tile.end || column >= out) continue;
          gate[i] = gates[slot];
          CONCLAVE_UNROLL
          for (int part = 0; part < halves; ++part) {
            inputs[i][part] = saved.load_aligned((slot * halves + part) * out + column);
          }
        }
        CONCLAVE_UNROLL
        for (int i = 0; i < batch_rows; ++i) {
          const int64_t slot = first + top + i;
          if (slot >= tile.end) continue;
          // C is zero past the last column, so such a lane adds nothing to the gate's gradient.
          const warp::ActivationGradients found = warp::activate_backward(
              kind, Array(c, true).load_aligned((top + i) * staged_stride + at), inputs[i][0],
              inputs[i][halves - 1], gate[i]);
          const float d_gate = lanes.sum(found.d_gate);
          if (at == 0) d_gate_terms[slot * count_of(out, tile_columns) + tile.column] = d_gate;
          if (column >= out) continue;
          saved.store_aligned(slot * halves * out + column, found.d_first);
          if (halves == 2) saved.store_aligned((slot * halves + 1) * out + column, found.d_second);
          Array(work, true).store_aligned(slot * out + column, found.output);
        }
      }
    });
  }
};

// grad[group] += d_y[its slots]ᵀ·x[its slots], from the fp32 accumulators. Either side may be
// gathered. A group with no slots has no tiles.
struct WeightGradient : Groups {
  static constexpr bool a_is_k_major = false;
  static constexpr bool b_is_k_major = false;
  static constexpr bool is_staged = false;

  struct Side {
    const Bf16* rows;  // [any, width]
    const int32_t* gather;
    int32_t width;
  };

  Side d_y;
  Side x;
  warp::Gradient grad;  // [groups, d_y.width, x.width]

  [[nodiscard]] CONCLAVE_PORTABLE Grid grid(int32_t size) const {
    return {size > 0 ? count_of(d_y.width, tile_rows) : 0, count_of(x.width, tile_columns)};
  }

  [[nodiscard]] CONCLAVE_PORTABLE static int32_t depth(const Tile& tile) {
    return tile.end - tile.begin;
  }

  [[nodiscard]] CONCLAVE_PORTABLE Window a(const Tile& tile) const {
    return {d_y.rows, d_y.width, tile.begin, tile.end, tile.row * tile_rows, d_y.gather};
  }

  [[nodiscard]] CONCLAVE_PORTABLE Window b(const Tile& tile) const {
    return {x.rows, x.width, tile.begin, tile.end, tile.column * tile_columns, x.gather};
  }

  template <class Fetch>
  CONCLAVE_PORTABLE void prefetch(const Tile& tile, int thread, Fetch fetch) const {
    const int line = grad.is_exact ? 16 : 32;  // elements in 128 bytes
    const int row = thread / 2;
    for (int column = thread % 2 * line; column < tile_columns; column += 2 * line) {
      if (row >= rows_left(tile) || column >= columns_left(tile)) return;
      fetch(grad.address(index_of(tile, row, column)));
    }
  }

  template <int Count, class PairAt>
  CONCLAVE_PORTABLE void add(const Tile& tile, PairAt pair_at) const {
    if (grad.is_exact) return add_as<double, Count, 4>(tile, pair_at);
    add_as<float, Count, 16>(tile, pair_at);
  }

 private:
  // From the tile's corner to the edges of the matrix.
  [[nodiscard]] CONCLAVE_PORTABLE int32_t rows_left(const Tile& tile) const {
    return d_y.width - tile.row * tile_rows;
  }
  [[nodiscard]] CONCLAVE_PORTABLE int32_t columns_left(const Tile& tile) const {
    return x.width - tile.column * tile_columns;
  }

  [[nodiscard]] CONCLAVE_PORTABLE int64_t index_of(const Tile& tile, int row, int column) const {
    const int64_t matrix_row = int64_t{tile.group} * d_y.width + tile.row * tile_rows + row;
    return matrix_row * x.width + tile.column * tile_columns + column;
  }

  // It loads `Batch` pairs before it stores any, so that their loads overlap. Places are taken from
  // the thread's first pair, which on a GPU makes them constants.
  template <class Sum, int Count, int Batch, class PairAt>
  CONCLAVE_PORTABLE void add_as(const Tile& tile, PairAt pair_at) const {
    using Sums = warp::TwoSums<Sum>;
    const Pair origin = pair_at(0);
    Sum* start = static_cast<Sum*>(grad.data) + index_of(tile, origin.row, origin.column);
    const int32_t rows = rows_left(tile) - origin.row;
    const int32_t columns = columns_left(tile) - origin.column;
    const auto with_target = [&](int i, auto body) {
      const Pair pair = pair_at(i);
      const int row = pair.row - origin.row;
      const int column = pair.column - origin.column;
      if (row >= rows || column >= columns) return;
      body(*reinterpret_cast<Sums*>(start + row * x.width + column), pair);
    };
    CONCLAVE_UNROLL
    for (int first = 0; first < Count; first += Batch) {
      Sums sums[Batch]{};
      CONCLAVE_UNROLL
      for (int i = 0; i < Batch; ++i) {
        with_target(first + i, [&](const Sums& target, const Pair&) { sums[i] = target; });
      }
      CONCLAVE_UNROLL
      for (int i = 0; i < Batch; ++i) {
        with_target(first + i, [&](Sums& target, const Pair& pair) {
          target = {warp::added(sums[i].first, pair.first),
                    warp::added(sums[i].second, pair.second)};
        });
      }
    }
  }
};

}  // namespace conclave::tile
