#pragma once

// The optimizer's kernels. Each warp handles one span of a flat shard.

#include "core/kernels/ops/adamw_spec.h"
#include "core/kernels/warp/gradient.h"

namespace conclave::warp {

struct SquaredNorm {
  static constexpr int64_t span = 16 * column_span;

  int64_t size;
  Array values;
  double* partial_sums;  // one per warp

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    float sum = 0;
    for_each_pack_in_span(warp, span, size, lanes, [&](int64_t at, int64_t count) {
      const Pack x = values.load(at, count);
      sum += sum_of(x * x);
    });
    sum = lanes.sum(sum);
    if (lanes.index() == 0) partial_sums[warp] = sum;
  }
};

// The squared norm of an exact gradient's fp32 values, as one exact sum for each of `square_units`.
struct ExactSquaredNorm {
  static constexpr int64_t span = SquaredNorm::span;
  static constexpr int levels = square_units.size();

  int64_t size;
  Gradient values;
  double* partial_sums;  // [warps, levels]

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    double sums[levels]{};
    for_each_pack_in_span(warp, span, size, lanes, [&](int64_t at, int64_t count) {
      const Pack pack = values.load(at, count);
      for (const double x : pack.values) {
        double rest = x * x;
        for (int level = 0; level < levels; ++level) {
          const double piece = rounded_to(square_unit(level), rest);
          sums[level] += piece;
          rest -= piece;
        }
      }
    });
    for (int level = 0; level < levels; ++level) {
      const double sum = lanes.sum(sums[level]);
      if (lanes.index() == 0) partial_sums[warp * levels + level] = sum;
    }
  }
};

// Clips the gradient, applies AdamW, refreshes the bf16 copy and zeroes the gradient, in one pass.
struct AdamWUpdate {
  static constexpr int64_t span = 4 * column_span;

  int64_t size;
  AdamWSpec spec;
  const AdamWStep* step;
  const float* norm;
  Gradient grad;
  Array master;
  Array first_moment;
  Array second_moment;
  Array bf16_copy;  // may be absent

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const AdamWStep now = *step;
    const bool usable = is_usable(*norm);
    const float clip = clip_factor(*norm, spec.clip_norm);
    for_each_pack_in_span(warp, span, size, lanes, [&](int64_t at, int64_t count) {
      if (usable) {
        const Pack g = grad.load(at, count) * clip;
        const Pack mean = first_moment.load(at, count) * spec.beta1 + g * spec.one_minus_beta1;
        const Pack square =
            second_moment.load(at, count) * spec.beta2 + g * g * spec.one_minus_beta2;
        const Pack direction = make_pack(
            [&](int i) { return mean[i] / (sqrtf(square[i]) * now.second_correction + spec.eps); });
        const Pack weight = master.load(at, count) * (1 - now.lr * spec.weight_decay) -
                            direction * (now.lr * now.first_correction);
        first_moment.store(at, count, mean);
        second_moment.store(at, count, square);
        master.store(at, count, weight);
        if (bf16_copy.exists()) bf16_copy.store(at, count, weight);
      }
      grad.clear(at, count);
    });
  }
};

}  // namespace conclave::warp
