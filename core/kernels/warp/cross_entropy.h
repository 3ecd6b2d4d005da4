#pragma once

#include <cfloat>

#include "core/kernels/warp/pack.h"

namespace conclave::warp {

// cap · tanh(logit / cap), or the logit itself if the cap is 0.
struct LogitCap {
  float cap = 0;

  [[nodiscard]] CONCLAVE_PORTABLE float operator()(float logit) const {
    return cap > 0 ? cap * tanhf(logit * fast_inverse(cap)) : logit;
  }

  [[nodiscard]] CONCLAVE_PORTABLE Pack operator()(const Pack& logits) const {
    return cap > 0 ? make_pack([&](int i) { return (*this)(logits[i]); }) : logits;
  }

  // Its derivative where its value is `capped`.
  [[nodiscard]] CONCLAVE_PORTABLE float slope(float capped) const {
    const float share = cap > 0 ? capped * fast_inverse(cap) : 0;
    return 1 - share * share;
  }
};

// A warp takes one token: one pass finds its loss, and a second turns its logits into their
// gradient, in place.
struct CrossEntropy {
  int64_t vocabulary;
  int64_t stride;
  Array logits;
  const int32_t* targets;
  float* losses;
  const float* scale;    // the factor on the gradient, or null for the losses alone
  int64_t scale_stride;  // 1 if each token has its own, and 0 if they share one
  LogitCap capped;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t token, Lanes lanes) const {
    const int64_t start = token * stride;
    const int64_t target = targets[token];
    float highest = -FLT_MAX;
    float sum = 0;  // of exp(logit - highest)
    for_each_pack(vocabulary, lanes, [&](int64_t at, int64_t count) {
      Pack x = capped(logits.load(start + at, count));
      const float before = highest;
      for (int i = 0; i < pack_size; ++i) {
        if (i >= count) x[i] = -INFINITY;
        highest = x[i] > highest ? x[i] : highest;
      }
      sum = sum * expf(before - highest) +
            sum_of(make_pack([&](int i) { return expf(x[i] - highest); }));
    });
    const float maximum = lanes.max(highest);
    const float log_sum = maximum + logf(lanes.sum(sum * expf(highest - maximum)));
    if (lanes.index() == 0) losses[token] = log_sum - capped(logits.at(start + target));
    if (!scale) return;
    const float factor = scale[token * scale_stride];
    lanes.sync();
    for_each_pack(vocabulary, lanes, [&](int64_t at, int64_t count) {
      const Pack x = capped(logits.load(start + at, count));
      logits.store(start + at, count, make_pack([&](int i) {
                     const float hit = at + i == target ? 1.0F : 0.0F;
                     return (expf(x[i] - log_sum) - hit) * factor * capped.slope(x[i]);
                   }));
    });
  }
};

}  // namespace conclave::warp
