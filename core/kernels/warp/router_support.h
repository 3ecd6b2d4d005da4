#pragma once

// Two small kernels around the GPU's router.

#include "core/kernels/support/exact_sum.h"
#include "core/kernels/warp/pack.h"

namespace conclave::warp {

// Writes each fp32 value as three bf16 ones whose exact sum it is. Each warp handles one span.
struct SplitIntoBf16 {
  static constexpr int parts = 3;

  int64_t size;
  Array values;
  Array split;  // [parts, size]

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    for_each_pack_in_span(warp, column_span, size, lanes, [&](int64_t at, int64_t count) {
      Pack rest = values.load(at, count);
      for (int part = 0; part < parts; ++part) {
        const Pack rounded =
            make_pack([&](int i) { return same_bits<float>(to_bf16_pair(rest[i], 0) << 16); });
        split.store(part * size + at, count, rounded);
        rest = rest - rounded;
      }
    });
  }
};

// One warp does what RouterKernel::add_to_totals describes.
struct AddToTotals {
  int64_t experts;
  const float* losses;
  const int64_t* counts;
  double* loss_totals;
  double* count_totals;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t /*warp*/, Lanes lanes) const {
    for (int i = lanes.index(); i < 3; i += Lanes::count) {
      loss_totals[i] += rounded_to(loss_unit, losses[i]);
    }
    for (int64_t e = lanes.index(); e < experts; e += Lanes::count) {
      count_totals[e] += static_cast<double>(counts[e]);
    }
  }
};

}  // namespace conclave::warp
