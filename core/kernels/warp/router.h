#pragma once

// A warp takes a block of tokens; its lanes share out each token's experts.

#include "core/kernels/router_spec.h"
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

// Rows of the per-expert statistics, [statistic_rows, E], and of their derivatives.
// `mass` sums probabilities for the switch loss, and gates for the importance loss.
// The z-loss's sum is the first element of its row.
enum Statistic : std::uint8_t { chosen, mass, smooth_load, z_sum, statistic_rows };

struct TokenSummary {
  float log_sum;        // of the scores
  float clean_log_sum;  // of the scores without noise
  int32_t runner_up;    // the best expert that lost; only found for the smooth load
};

struct RouterArgs {
  RouterSpec spec;
  int64_t tokens;
  int64_t tokens_per_warp;
  const float* logits;
  float* scores;         // [N, E]
  float* probabilities;  // [N, E]
  TokenSummary* summaries;
  int32_t* experts;
  float* gates;

  [[nodiscard]] CONCLAVE_PORTABLE int64_t width() const {
    return spec.experts * (spec.has_noise_logits ? 2 : 1);
  }

  [[nodiscard]] CONCLAVE_PORTABLE bool noisy() const {
    return spec.has_noise_logits && spec.noise.step_key;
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

// Also writes the softmax.
template <class Lanes>
CONCLAVE_PORTABLE float log_sum_exp(const float* values, int64_t size, float* softmax,
                                    Lanes lanes) {
  float highest = -INFINITY;
  for (int64_t i = lanes.index(); i < size; i += Lanes::count) {
    highest = values[i] > highest ? values[i] : highest;
  }
  highest = lanes.max(highest);
  float sum = 0;
  for (int64_t i = lanes.index(); i < size; i += Lanes::count) {
    const float power = expf(values[i] - highest);
    softmax[i] = power;
    sum += power;
  }
  sum = lanes.sum(sum);
  const float inverse = 1 / sum;
  for (int64_t i = lanes.index(); i < size; i += Lanes::count) softmax[i] *= inverse;
  return highest + logf(sum);
}

struct RouterForward : RouterArgs {
  float* statistics;  // [warps, statistic_rows, E], zeroed

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const int64_t end = smaller(tokens, (warp + 1) * tokens_per_warp);
    for (int64_t token = warp * tokens_per_warp; token < end; ++token) {
      select(token, lanes);
      lanes.sync();
      weigh(token, statistics + warp * statistic_rows * spec.experts, lanes);
      lanes.sync();
    }
  }

  template <class Lanes>
  CONCLAVE_PORTABLE void select(int64_t token, Lanes lanes) const {
    const int64_t size = spec.experts;
    const float* clean = logits + token * width();
    float* score = scores + token * size;
    for (int64_t e = lanes.index(); e < size; e += Lanes::count) {
      score[e] = noisy() ? clean[e] + noise_scale(clean[size + e]) * noise(token, e) : clean[e];
    }
    float* probability = probabilities + token * size;
    TokenSummary summary{0, log_sum_exp(clean, size, probability, lanes), -1};
    summary.log_sum =
        noisy() ? log_sum_exp(score, size, probability, lanes) : summary.clean_log_sum;

    uint64_t highest_left = UINT64_MAX;
    for (int64_t place = 0; place < spec.top_k + has_smooth_load(); ++place) {
      uint64_t best = 0;
      for (int64_t e = lanes.index(); e < size; e += Lanes::count) {
        const uint64_t own = standing(score[e], e);
        const uint64_t candidate = own <= highest_left ? own : 0;
        best = candidate > best ? candidate : best;
      }
      best = lanes.max(best);
      highest_left = best - 1;
      if (place == spec.top_k) {
        summary.runner_up = expert_at(best);
      } else if (lanes.index() == 0) {
        experts[token * spec.top_k + place] = expert_at(best);
      }
    }
    if (lanes.index() == 0) summaries[token] = summary;
  }

  template <class Lanes>
  CONCLAVE_PORTABLE void weigh(int64_t token, float* totals, Lanes lanes) const {
    const int64_t size = spec.experts;
    const float* probability = probabilities + token * size;
    const int32_t* winners = experts + token * spec.top_k;
    float share = 0;
    for (int64_t j = 0; j < spec.top_k; ++j) share += probability[winners[j]];
    for (int64_t j = lanes.index(); j < spec.top_k; j += Lanes::count) {
      const float gate = spec.normalize ? probability[winners[j]] / share : probability[winners[j]];
      gates[token * spec.top_k + j] = gate;
      totals[chosen * size + winners[j]] += 1;
      if (spec.balance_loss == BalanceLoss::importance_load) {
        totals[mass * size + winners[j]] += gate;
      }
    }
    if (spec.balance_loss == BalanceLoss::switch_loss) {
      for (int64_t e = lanes.index(); e < size; e += Lanes::count) {
        totals[mass * size + e] += probability[e];
      }
    } else if (has_smooth_load()) {
      const float* clean = logits + token * width();
      for (int64_t e = lanes.index(); e < size; e += Lanes::count) {
        const float margin = clean[e] - scores[token * size + rival(token, e)];
        totals[smooth_load * size + e] +=
            0.5F * erfcf(-0.70710678F * margin / noise_scale(clean[size + e]));
      }
    }
    if (lanes.index() == 0) {
      totals[z_sum * size] += summaries[token].clean_log_sum * summaries[token].clean_log_sum;
    }
  }
};

// One warp turns the micro-batch's totals into losses, and into their derivatives by each total.
struct RouterLosses : RouterArgs {
  const float* totals;  // [statistic_rows, E]
  float* derivatives;   // the same shape
  int64_t* counts;
  float* losses;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t /*warp*/, Lanes lanes) const {
    const int64_t size = spec.experts;
    const auto n = static_cast<float>(tokens);
    const float factor = static_cast<float>(size) / (n * n * static_cast<float>(spec.top_k));
    float balance = 0;
    for (int64_t e = lanes.index(); e < size; e += Lanes::count) {
      counts[e] = static_cast<int64_t>(totals[chosen * size + e]);
      if (spec.balance_loss != BalanceLoss::switch_loss) continue;
      derivatives[mass * size + e] = factor * totals[chosen * size + e];
      balance += derivatives[mass * size + e] * totals[mass * size + e];
    }
    balance = lanes.sum(balance);
    if (spec.balance_loss == BalanceLoss::importance_load) {
      balance = variation(mass, lanes);
      balance += variation(has_smooth_load() ? smooth_load : chosen, lanes);
    }
    if (lanes.index() == 0) {
      losses[0] = balance;
      losses[1] = totals[z_sum * size] / n;
    }
  }

  // The squared coefficient of variation of one row.
  template <class Lanes>
  [[nodiscard]] CONCLAVE_PORTABLE float variation(Statistic row, Lanes lanes) const {
    const int64_t size = spec.experts;
    const float* values = totals + row * size;
    const float per_expert = 1 / static_cast<float>(size);
    float sum = 0;
    for (int64_t e = lanes.index(); e < size; e += Lanes::count) sum += values[e];
    const float mean = lanes.sum(sum) * per_expert;
    float squares = 0;
    for (int64_t e = lanes.index(); e < size; e += Lanes::count) {
      squares += (values[e] - mean) * (values[e] - mean);
    }
    const float divisor = mean * mean + variation_eps;
    const float result = lanes.sum(squares) * per_expert / divisor;
    for (int64_t e = lanes.index(); e < size; e += Lanes::count) {
      derivatives[row * size + e] = 2 * per_expert * (values[e] - mean - mean * result) / divisor;
    }
    return result;
  }
};

struct RouterBackward : RouterArgs {
  const float* derivatives;
  const float* d_gates;
  float* d_logits;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const int64_t end = smaller(tokens, (warp + 1) * tokens_per_warp);
    for (int64_t token = warp * tokens_per_warp; token < end; ++token) {
      // The scores' gradient is built in the place of the clean logits'.
      through_softmax(token, lanes);
      lanes.sync();
      if (has_smooth_load()) through_rivals(token, lanes);
      through_noise(token, lanes);
    }
  }

  [[nodiscard]] CONCLAVE_PORTABLE float d_gate(int64_t choice) const {
    if (spec.balance_loss != BalanceLoss::importance_load) return d_gates[choice];
    return d_gates[choice] +
           spec.balance_weight * derivatives[mass * spec.experts + experts[choice]];
  }

  template <class Lanes>
  CONCLAVE_PORTABLE void through_softmax(int64_t token, Lanes lanes) const {
    const int64_t size = spec.experts;
    const int64_t first = token * spec.top_k;
    const float* probability = probabilities + token * size;
    float* d_score = d_logits + token * width();
    const auto d_probability = [&](int64_t e) {
      const bool counted = spec.balance_loss == BalanceLoss::switch_loss;
      return counted ? spec.balance_weight * derivatives[mass * size + e] : 0.0F;
    };
    float gate_mean = 0;
    for (int64_t j = first; j < first + spec.top_k; ++j) gate_mean += gates[j] * d_gate(j);
    float mean = 0;
    for (int64_t e = lanes.index(); e < size; e += Lanes::count) {
      mean += probability[e] * d_probability(e);
    }
    // Normalised gates are a softmax over the winners alone; plain ones involve every expert.
    mean = lanes.sum(mean) + (spec.normalize ? 0 : gate_mean);
    for (int64_t e = lanes.index(); e < size; e += Lanes::count) {
      d_score[e] = probability[e] * (d_probability(e) - mean);
    }
    lanes.sync();
    for (int64_t j = first + lanes.index(); j < first + spec.top_k; j += Lanes::count) {
      d_score[experts[j]] += gates[j] * (d_gate(j) - (spec.normalize ? gate_mean : 0));
    }
  }

  struct Pull {
    float on_margin;   // the objective's derivative by (clean score - rival's score)
    float deviations;  // that margin in units of the noise scale
  };

  [[nodiscard]] CONCLAVE_PORTABLE Pull load_pull(int64_t token, int64_t e) const {
    const int64_t size = spec.experts;
    const float* clean = logits + token * width();
    const float scale = noise_scale(clean[size + e]);
    const float z = (clean[e] - scores[token * size + rival(token, e)]) / scale;
    const float density = 0.39894228F * expf(-0.5F * z * z);
    return {spec.balance_weight * derivatives[smooth_load * size + e] * density / scale, z};
  }

  template <class Lanes>
  CONCLAVE_PORTABLE void through_rivals(int64_t token, Lanes lanes) const {
    const int32_t runner_up = summaries[token].runner_up;
    float on_runner_up = 0;
    float on_last_winner = 0;
    for (int64_t e = lanes.index(); e < spec.experts; e += Lanes::count) {
      (rival(token, e) == runner_up ? on_runner_up : on_last_winner) +=
          load_pull(token, e).on_margin;
    }
    on_runner_up = lanes.sum(on_runner_up);
    on_last_winner = lanes.sum(on_last_winner);
    if (lanes.index() == 0) {
      d_logits[token * width() + runner_up] -= on_runner_up;
      d_logits[token * width() + experts[(token + 1) * spec.top_k - 1]] -= on_last_winner;
    }
    lanes.sync();
  }

  template <class Lanes>
  CONCLAVE_PORTABLE void through_noise(int64_t token, Lanes lanes) const {
    if (!spec.has_noise_logits && spec.z_weight == 0) return;
    const int64_t size = spec.experts;
    const float* clean = logits + token * width();
    float* d_clean = d_logits + token * width();
    const float log_sum = summaries[token].clean_log_sum;
    const float z_factor = spec.z_weight * 2 * log_sum / static_cast<float>(tokens);
    for (int64_t e = lanes.index(); e < size; e += Lanes::count) {
      const Pull pull = has_smooth_load() ? load_pull(token, e) : Pull{0, 0};
      if (spec.has_noise_logits) {
        const float d_scale =
            noisy() ? d_clean[e] * noise(token, e) - pull.on_margin * pull.deviations : 0;
        d_clean[size + e] = d_scale / (1 + expf(-clean[size + e]));
      }
      d_clean[e] += pull.on_margin + (z_factor == 0 ? 0 : z_factor * expf(clean[e] - log_sum));
    }
  }
};

}  // namespace conclave::warp
