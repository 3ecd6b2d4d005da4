#pragma once

// The kernels around tile::Odds. With s the sum of a token's odds, its loss is log(1 + s), and the
// gradient of its logits is its odds, with -s for the target, times scale / (1 + s). That factor is
// applied to the narrow side of each backward product. With a cap, each of the odds is stored times
// its slope. Each warp handles one token.

#include "core/kernels/warp/cross_entropy.h"

namespace conclave::warp {

struct TargetLogits {
  int64_t width;  // D
  Array x;
  Array weight;  // [V, D]
  const int32_t* targets;
  float* target_logits;
  LogitCap capped;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t token, Lanes lanes) const {
    const int64_t target = targets[token];
    float sum = 0;
    for_each_pack(width, lanes, [&](int64_t at, int64_t count) {
      sum += sum_of(x.load(token * width + at, count) * weight.load(target * width + at, count));
    });
    sum = lanes.sum(sum);
    if (lanes.index() == 0) target_logits[token] = capped(sum);
  }
};

struct OddsLoss {
  // Odds past this could overflow in the backward products. It is a loss of about 60 nats.
  static constexpr float most_odds = 1e26F;

  CrossEntropy plain;  // its `logits` are the odds
  int64_t width;
  Array x;
  Array weight;
  const float* target_logits;
  int64_t terms;
  const float* sums;  // [tokens, terms]
  float* factors;     // this and the next are written only if there is a scale
  Array scaled_x;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t token, Lanes lanes) const {
    float sum = 0;
    for (int64_t i = lanes.index(); i < terms; i += Lanes::count) sum += sums[token * terms + i];
    sum = lanes.sum(sum);
    const bool overflows = sum > most_odds;
    if (overflows) {
      write_logits(token, lanes);
      plain(token, lanes);
    } else if (lanes.index() == 0) {
      plain.losses[token] = log1pf(sum);
      const float own = -sum * plain.capped.slope(target_logits[token]);
      if (plain.scale) plain.logits.put(token * plain.stride + plain.targets[token], own);
    }
    if (!plain.scale) return;
    const float factor = overflows ? 1 : plain.scale[token * plain.scale_stride] / (1 + sum);
    if (lanes.index() == 0) factors[token] = factor;
    for_each_pack(width, lanes, [&](int64_t at, int64_t count) {
      scaled_x.store(token * width + at, count, x.load(token * width + at, count) * factor);
    });
  }

  // Computes the token's logits again, without tensor cores. It is slow, but rarely needed.
  template <class Lanes>
  CONCLAVE_PORTABLE void write_logits(int64_t token, Lanes lanes) const {
    for (int64_t word = lanes.index(); word < plain.vocabulary; word += Lanes::count) {
      float logit = 0;
      for (int64_t at = 0; at < width; at += pack_size) {
        logit +=
            sum_of(x.load_aligned(token * width + at) * weight.load_aligned(word * width + at));
      }
      plain.logits.put(token * plain.stride + word, logit);
    }
    lanes.sync();
  }
};

// rows[i] *= factors[i].
struct ScaleRows {
  int64_t width;
  Array rows;
  const float* factors;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t row, Lanes lanes) const {
    const float factor = factors[row];
    for_each_pack(width, lanes, [&](int64_t at, int64_t count) {
      rows.store(row * width + at, count, rows.load(row * width + at, count) * factor);
    });
  }
};

}  // namespace conclave::warp
