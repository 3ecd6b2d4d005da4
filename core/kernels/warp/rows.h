#pragma once

// Kernels that move whole rows: gather, combine, and the embedding's gradient.

#include "core/kernels/warp/gradient.h"

namespace conclave::warp {

// target[i] = Σ_j source[slots[i, j]], skipping slots of -1. Each warp computes one target row.
struct GatherSum {
  int64_t width;
  int64_t slots_per_row;
  const int32_t* slots;
  Array source;
  Array target;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t row, Lanes lanes) const {
    for_each_pack(width, lanes, [&](int64_t at, int64_t count) {
      Pack sum{};
      for (int64_t j = row * slots_per_row; j < (row + 1) * slots_per_row; ++j) {
        if (slots[j] >= 0) sum = sum + source.load(slots[j] * width + at, count);
      }
      target.store(row * width + at, count, sum);
    });
  }
};

// target[indices[i]] += source[i], without atomics. There is one warp per sorted index and column
// span. The warp at the first of a run of equal indices sums the whole run, and the others return.
struct ScatterAdd {
  int64_t rows;
  int64_t width;
  const int32_t* sorted_indices;
  const int64_t* order;  // the source row of each sorted index
  Array source;
  Gradient target;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const int64_t first = warp % rows;
    const int64_t index = sorted_indices[first];
    if (first > 0 && sorted_indices[first - 1] == index) return;
    for_each_pack_in_span(warp / rows, column_span, width, lanes, [&](int64_t at, int64_t count) {
      Pack sum{};
      for (int64_t place = first; place < rows && sorted_indices[place] == index; ++place) {
        sum = sum + source.load(order[place] * width + at, count);
      }
      target.add(index * width + at, count, sum);
    });
  }
};

}  // namespace conclave::warp
