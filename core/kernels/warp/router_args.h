#pragma once

// The arguments that the router's kernels have in common. Each warp takes a block of tokens, and
// its lanes divide each token's experts among them.

#include "core/kernels/ops/router_spec.h"
#include "core/kernels/warp/lanes.h"
#include "core/kernels/warp/router_scoring.h"

namespace conclave::warp {

// A score and its expert as one number that sorts by score, then by lower index. Even NaN has a
// place in this order, so the winners are always k different, valid experts.
CONCLAVE_PORTABLE uint64_t sort_key(float score, int64_t expert) {
  const auto bits = same_bits<uint32_t>(score + 0.0F);  // -0 becomes +0
  const uint32_t ordered = (bits >> 31) != 0 ? ~bits : bits | 0x80000000;
  return static_cast<uint64_t>(ordered) << 32 | ~static_cast<uint32_t>(expert);
}

CONCLAVE_PORTABLE int32_t expert_at(uint64_t key) {
  return static_cast<int32_t>(~static_cast<uint32_t>(key));
}

CONCLAVE_PORTABLE float noise_scale(float logit) { return softplus(logit) + min_noise_scale; }

// Rows of the per-expert statistics, [statistic_rows, E], and of their derivatives.
// `mass` sums probabilities for the switch loss, and gates for the importance loss.
// The z-loss's sum is the first element of its row.
enum Statistic : std::uint8_t { chosen, mass, smooth_load, entropy, z_sum, statistic_rows };

struct TokenSummary {
  float log_sum;        // the log-sum-exp of the values whose softmax gives the probabilities
  float clean_log_sum;  // the log-sum-exp of the scores without noise
  int32_t runner_up;    // the best expert that was not chosen; set only for the smooth load
};

struct RouterArgs {
  RouterSpec spec;
  int64_t tokens;
  int64_t tokens_per_warp;
  const float* logits;
  float* scores;  // [N, E]: the clean logits plus noise; `logits` itself if there is never any
  // [N, E]: the affinities over their sum, which is the softmax of their logarithms.
  float* probabilities;
  TokenSummary* summaries;
  int32_t* experts;
  float* gates;

  [[nodiscard]] CONCLAVE_PORTABLE int64_t width() const {
    return spec.num_experts * (spec.use_noisy_top_k ? 2 : 1);
  }

  // The number of tokens that the losses are means over.
  [[nodiscard]] CONCLAVE_PORTABLE float counted() const {
    return static_cast<float>(spec.all_tokens > 0 ? spec.all_tokens : tokens);
  }

  [[nodiscard]] CONCLAVE_PORTABLE bool noisy() const {
    return spec.use_noisy_top_k && spec.noise.step_key;
  }

  // Whether affinities come from `affinity_of`, and not from a softmax.
  [[nodiscard]] CONCLAVE_PORTABLE bool is_elementwise() const {
    return spec.scoring != Scoring::softmax;
  }

  // The gate before it is normalised.
  [[nodiscard]] CONCLAVE_PORTABLE float affinity(int64_t token, int64_t expert) const {
    const int64_t at = token * spec.num_experts + expert;
    return is_elementwise() ? affinity_of(scores[at], spec).value : probabilities[at];
  }

  // Whether an expert's load is the probability that the noise makes it win, which has a gradient.
  // If not, the load is the count of its tokens.
  [[nodiscard]] CONCLAVE_PORTABLE bool has_smooth_load() const {
    return spec.balance_loss == BalanceLoss::importance_load && noisy() &&
           spec.top_k < spec.num_experts;
  }

  [[nodiscard]] CONCLAVE_PORTABLE float noise(int64_t token, int64_t expert) const {
    return random_normal(spec.noise.key(), spec.noise.counter(token, spec.num_experts, expert));
  }

  // The expert whose score `expert` has to beat to be among the winners.
  [[nodiscard]] CONCLAVE_PORTABLE int32_t rival(int64_t token, int64_t expert) const {
    const float* score = scores + token * spec.num_experts;
    const int32_t last = experts[(token + 1) * spec.top_k - 1];
    const bool won = sort_key(score[expert], expert) >= sort_key(score[last], last);
    return won ? summaries[token].runner_up : last;
  }
};

}  // namespace conclave::warp
