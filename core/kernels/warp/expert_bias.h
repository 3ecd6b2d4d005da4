#pragma once

// The experts' biases, on rows that are sorted by expert.

#include "core/kernels/warp/pack.h"

namespace conclave::warp {

struct ExpertBiasArgs {
  int64_t experts;
  int64_t width;
  const int32_t* ends;    // one past each expert's last slot
  const float* gates;     // each slot's factor on the bias; null for 1
  const int32_t* gather;  // each slot's row of `rows`; null if they are sorted
  Array rows;             // [any, width]

  [[nodiscard]] CONCLAVE_PORTABLE int64_t expert_of(int64_t slot) const {
    int64_t low = 0;
    for (int64_t high = experts - 1; low < high;) {
      const int64_t middle = (low + high) / 2;
      if (ends[middle] > slot) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return low;
  }

  [[nodiscard]] CONCLAVE_PORTABLE float factor(int64_t slot) const {
    return gates ? gates[slot] : 1;
  }
  [[nodiscard]] CONCLAVE_PORTABLE int64_t start(int64_t slot) const {
    return (gather ? gather[slot] : slot) * width;
  }
};

// Adds each slot's bias to its row. Each warp handles one slot.
struct AddExpertBias : ExpertBiasArgs {
  Array bias;  // [experts, width]

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t slot, Lanes lanes) const {
    const int64_t own = expert_of(slot) * width;
    const int64_t row = start(slot);
    const float gate = factor(slot);
    for_each_pack(width, lanes, [&](int64_t at, int64_t count) {
      rows.store(row + at, count, rows.load(row + at, count) + bias.load(own + at, count) * gate);
    });
  }
};

// Adds row · bias to the first of each slot's terms of its gate's gradient. Each warp handles one
// slot.
struct BiasToGateGradient : ExpertBiasArgs {
  Array bias;
  int64_t terms_per_slot;
  float* terms;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t slot, Lanes lanes) const {
    const int64_t own = expert_of(slot) * width;
    const int64_t row = start(slot);
    float sum = 0;
    for_each_pack(width, lanes, [&](int64_t at, int64_t count) {
      sum += sum_of(rows.load(row + at, count) * bias.load(own + at, count));
    });
    sum = lanes.sum(sum);
    if (lanes.index() == 0) terms[slot * terms_per_slot] += sum;
  }
};

// Sums the rows of each expert in equal pieces. There is one warp per piece and column span.
struct ExpertBiasSums : ExpertBiasArgs {
  static constexpr int64_t pieces = 16;

  Array sums;  // [experts, pieces, width]

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const int64_t spans = ceil_div(width, column_span);
    const int64_t expert = warp / spans / pieces;
    const int64_t piece = warp / spans % pieces;
    const int64_t first = expert > 0 ? ends[expert - 1] : 0;
    const int64_t size = ends[expert] - first;
    const int64_t end = first + size * (piece + 1) / pieces;
    for_each_pack_in_span(warp % spans, column_span, width, lanes, [&](int64_t at, int64_t count) {
      Pack sum{};
      for (int64_t slot = first + size * piece / pieces; slot < end; ++slot) {
        sum = sum + rows.load(start(slot) + at, count) * factor(slot);
      }
      sums.store(warp / spans * width + at, count, sum);
    });
  }
};

}  // namespace conclave::warp
