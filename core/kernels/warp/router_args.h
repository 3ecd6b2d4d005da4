#pragma once

// What the router's kernels share. A warp takes a block of tokens; its lanes share out each token's
// experts.

#include "core/kernels/ops/router_spec.h"
#include "core/kernels/warp/lanes.h"

namespace conclave::warp {

// A score and its expert as one number that sorts by score, then by lower index. Even NaN has a
// place in this order, so the winners are always k different, valid experts.
CONCLAVE_PORTABLE uint64_t standing(float score, int64_t expert) {
  const auto bits = same_bits<uint32_t>(score + 0.0F);  // -0 becomes +0
  const uint32_t ordered = (bits >> 31) != 0 ? ~bits : bits | 0x80000000;
  return static_cast<uint64_t>(ordered) << 32 | ~static_cast<uint32_t>(expert);
}

CONCLAVE_PORTABLE int32_t expert_at(uint64_t standing) {
  return static_cast<int32_t>(~static_cast<uint32_t>(standing));
}

CONCLAVE_PORTABLE float noise_scale(float logit) {
  return (logit > 20 ? logit : log1pf(expf(logit))) + min_noise_scale;
}

CONCLAVE_PORTABLE float logistic(float x) { return 1 / (1 + expf(-x)); }

CONCLAVE_PORTABLE float log_logistic(float x) { return fminf(x, 0) - log1pf(expf(-fabsf(x))); }

// Rows of the per-expert statistics, [statistic_rows, E], and of their derivatives.
// `mass` sums probabilities for the switch loss, and gates for the importance loss.
// The z-loss's sum is the first element of its row.
enum Statistic : std::uint8_t { chosen, mass, smooth_load, entropy, z_sum, statistic_rows };

struct TokenSummary {
  float log_sum;        // of what the probabilities are the softmax of
  float clean_log_sum;  // of the scores without noise
  int32_t runner_up;    // the best expert that lost; only found for the smooth load
};

struct RouterArgs {
  RouterSpec spec;
  int64_t tokens;
  int64_t tokens_per_warp;
  const float* logits;
  float* scores;         // [N, E]
  float* probabilities;  // [N, E]; sigmoid scores over their sum are the softmax of their logarithm
  TokenSummary* summaries;
  int32_t* experts;
  float* gates;

  [[nodiscard]] CONCLAVE_PORTABLE int64_t width() const {
    return spec.experts * (spec.has_noise_logits ? 2 : 1);
  }

  [[nodiscard]] CONCLAVE_PORTABLE bool noisy() const {
    return spec.has_noise_logits && spec.noise.step_key;
  }

  [[nodiscard]] CONCLAVE_PORTABLE bool is_sigmoid() const {
    return spec.scoring == Scoring::sigmoid;
  }

  // The gate before it is normalised.
  [[nodiscard]] CONCLAVE_PORTABLE float affinity(int64_t token, int64_t expert) const {
    const int64_t at = token * spec.experts + expert;
    return is_sigmoid() ? logistic(scores[at]) : probabilities[at];
  }

  // Otherwise the load is the plain count, which has no gradient.
  [[nodiscard]] CONCLAVE_PORTABLE bool has_smooth_load() const {
    return spec.balance_loss == BalanceLoss::importance_load && noisy() &&
           spec.top_k < spec.experts;
  }

  [[nodiscard]] CONCLAVE_PORTABLE float noise(int64_t token, int64_t expert) const {
    return random_normal(spec.noise.key(), spec.noise.counter(token, spec.experts, expert));
  }

  // The expert whose score `expert` has to beat to be among the winners.
  [[nodiscard]] CONCLAVE_PORTABLE int32_t rival(int64_t token, int64_t expert) const {
    const float* score = scores + token * spec.experts;
    const int32_t last = experts[(token + 1) * spec.top_k - 1];
    const bool won = standing(score[expert], expert) >= standing(score[last], last);
    return won ? summaries[token].runner_up : last;
  }
};

}  // namespace conclave::warp
