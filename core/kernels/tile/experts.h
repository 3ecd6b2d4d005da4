#pragma once

// The products that give an MoE layer's activations and their gradients. Rows are gathered as they
// are loaded, and the activation and its backward pass run in epilogues, so nothing else passes
// over the activations.

#include "core/kernels/tile/tile.h"
#include "core/kernels/warp/experts.h"

namespace conclave::tile {

// Eight columns of a group's bias, [groups, width], or zeros if there is none.
CONCLAVE_PORTABLE Pack bias_at(const Bf16* bias, const Tile& tile, int32_t width, int32_t column) {
  return bias ? Array(bias, true).load_aligned(int64_t{tile.group} * width + column) : Pack{};
}

// C, with either a bias or a scale: the down projection, the gradient of the up projection's input,
// and an adapter's narrow activations and their gradient.
template <bool IsKMajor>
struct Project : RowProduct {
  static constexpr bool b_is_k_major = IsKMajor;

  Bf16* result;                  // [slots, out]
  const Bf16* bias = nullptr;    // [groups, out]
  const float* gates = nullptr;  // [slots]: the factors on the bias
  float scale = 1;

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
      const int64_t to = slot * padded(out) + column;
      if (bias) {
        Array(result, true).store_aligned(to, staged.load_aligned(from) + offset * gates[slot]);
      } else if (scale != 1) {
        Array(result, true).store_aligned(to, staged.load_aligned(from) * scale);
      } else {
        Array(result, true).copy_aligned(to, staged, from);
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
    if (activation == Activation::geglu) return body(Constant<Activation::geglu>());
    if (activation == Activation::relu_squared) return body(Constant<Activation::relu_squared>());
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
    const Bf16* own = weights + int64_t{tile.group} * 2 * out * padded(in);
    return {own, padded(in), tile.column * half, out, 0, nullptr, out};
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

}  // namespace conclave::tile
