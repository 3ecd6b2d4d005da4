#pragma once

#include "core/kernels/tile/tile.h"
#include "core/kernels/warp/cross_entropy.h"

namespace conclave::tile {

// The head's logits, as odds against the target: exp(logit - the target's logit), and zero for the
// target itself. Those are the softmax's gradient up to a factor for each token, so the logits are
// written once, and only the two backward products read them. warp/odds.h has the rest.
struct Odds : RowProduct {
  static constexpr bool b_is_k_major = true;
  static constexpr bool takes_adapter = false;

  const int32_t* targets;
  const float* target_logits;
  Bf16* odds;      // [slots, stride], or null if only their sums are wanted
  int32_t stride;  // at least `out`, the vocabulary, rounded up to a multiple of 8
  float* sums;     // [slots, the grid's columns]
  warp::LogitCap capped{};

  [[nodiscard]] CONCLAVE_PORTABLE Window b(const Tile& tile) const {
    return weights_of(tile, true);
  }

  template <class Lanes>
  CONCLAVE_PORTABLE void finish(const Tile& tile, int first_row, const Bf16* c, Lanes lanes) const {
    const int at = lanes.index() * pack_size;
    const int32_t column = tile.column * tile_columns + at;
    const int32_t first = first_slot(tile) + first_row;
    CONCLAVE_NO_UNROLL
    for (int top = 0; top < rows_per_warp && first + top < tile.end; top += batch_rows) {
      int32_t target[batch_rows]{};
      float target_logit[batch_rows]{};
      CONCLAVE_UNROLL
      for (int i = 0; i < batch_rows; ++i) {
        if (first + top + i >= tile.end) continue;
        target[i] = targets[first + top + i];
        target_logit[i] = target_logits[first + top + i];
      }
      CONCLAVE_UNROLL
      for (int i = 0; i < batch_rows; ++i) {
        const int64_t token = first + top + i;
        if (token >= tile.end) continue;
        const Pack logits = capped(Array(c, true).load_aligned((top + i) * staged_stride + at));
        Pack own = warp::make_pack([&](int j) {
          const bool counts = column + j < out && column + j != target[i];
          return counts ? warp::fast_exp(logits[j] - target_logit[i]) : 0.0F;
        });
        const float sum = lanes.sum(warp::sum_of(own));
        if (capped.cap > 0)
          own = own * warp::make_pack([&](int j) { return capped.slope(logits[j]); });
        if (odds && column < out) Array(odds, true).store_aligned(token * stride + column, own);
        if (at == 0) sums[token * count_of(out, tile_columns) + tile.column] = sum;
      }
    }
  }
};

}  // namespace conclave::tile
