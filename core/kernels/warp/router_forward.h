#pragma once

#include "core/kernels/warp/router_args.h"

namespace conclave::warp {

// Returns the log-sum-exp of `values`, and writes their softmax.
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

// Calls take(place, index) for the `count` largest values, in the order of `sort_key`.
template <class Take, class Lanes>
CONCLAVE_PORTABLE void for_each_largest(const float* values, int64_t size, int64_t count, Take take,
                                        Lanes lanes) {
  uint64_t winner = 0;
  for (int64_t place = 0; place < count; ++place) {
    // Subtracting the last winner's key wraps around 2^64, which ranks the earlier winners last.
    uint64_t best = 0;
    for (int64_t i = lanes.index(); i < size; i += Lanes::count) {
      const uint64_t own = sort_key(values[i], i) - winner;
      best = own > best ? own : best;
    }
    winner += lanes.max(best);
    if (lanes.index() == 0) take(place, expert_at(winner));
  }
}

// Scores each token, selects its experts, and adds to the statistics of its warp.
struct RouterForward : RouterArgs {
  float* statistics;  // [warps, statistic_rows, E]
  float* keys;        // [warps, E + groups], if the choice is steered

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const int64_t end = smaller(tokens, (warp + 1) * tokens_per_warp);
    float* totals = statistics + warp * statistic_rows * spec.num_experts;
    for (int64_t i = lanes.index(); i < statistic_rows * spec.num_experts; i += Lanes::count)
      totals[i] = 0;
    for (int64_t token = warp * tokens_per_warp; token < end; ++token) {
      score(token, lanes);
      select(token,
             spec.is_steered()
                 ? steer(token, keys + warp * (spec.num_experts + spec.num_groups), lanes)
                 : scores + token * spec.num_experts,
             lanes);
      lanes.sync();
      weigh(token, totals, lanes);
      lanes.sync();
    }
  }

  template <class Lanes>
  CONCLAVE_PORTABLE void score(int64_t token, Lanes lanes) const {
    const int64_t size = spec.num_experts;
    const float* clean = logits + token * width();
    float* score = scores + token * size;
    for (int64_t e = lanes.index(); spec.use_noisy_top_k && e < size; e += Lanes::count) {
      score[e] = noisy() ? clean[e] + noise_scale(clean[size + e]) * noise(token, e) : clean[e];
    }
    float* probability = probabilities + token * size;
    TokenSummary summary{0, log_sum_exp(clean, size, probability, lanes), -1};
    if (is_elementwise()) {
      for (int64_t e = lanes.index(); e < size; e += Lanes::count)
        probability[e] = affinity_of(score[e], spec).log;
      summary.log_sum = log_sum_exp(probability, size, probability, lanes);
    } else {
      summary.log_sum =
          noisy() ? log_sum_exp(score, size, probability, lanes) : summary.clean_log_sum;
    }
    if (lanes.index() == 0) summaries[token] = summary;
  }

  // Fills `key` with affinity plus bias, or -infinity for experts outside the token's best groups.
  template <class Lanes>
  CONCLAVE_PORTABLE const float* steer(int64_t token, float* key, Lanes lanes) const {
    for (int64_t e = lanes.index(); e < spec.num_experts; e += Lanes::count) {
      key[e] = affinity(token, e) + (spec.bias ? spec.bias[e] : 0);
    }
    if (spec.top_groups == spec.num_groups) return key;
    const int64_t each = spec.num_experts / spec.num_groups;
    float* group_score = key + spec.num_experts;  // the sum of a group's best two
    lanes.sync();
    for (int64_t group = lanes.index(); group < spec.num_groups; group += Lanes::count) {
      float best = -INFINITY;
      float second = -INFINITY;
      for (int64_t e = group * each; e < (group + 1) * each; ++e) {
        second = fmaxf(second, fminf(best, key[e]));
        best = fmaxf(best, key[e]);
      }
      group_score[group] = each > 1 ? best + second : best;
    }
    lanes.sync();
    for (int64_t group = lanes.index(); group < spec.num_groups; group += Lanes::count) {
      int64_t ahead = 0;
      for (int64_t other = 0; other < spec.num_groups; ++other) {
        ahead += sort_key(group_score[other], other) > sort_key(group_score[group], group) ? 1 : 0;
      }
      if (ahead < spec.top_groups) continue;
      for (int64_t e = group * each; e < (group + 1) * each; ++e) key[e] = -INFINITY;
    }
    lanes.sync();
    return key;
  }

  template <class Lanes>
  CONCLAVE_PORTABLE void select(int64_t token, const float* key, Lanes lanes) const {
    const auto take = [&](int64_t place, int32_t expert) {
      (place < spec.top_k ? experts[token * spec.top_k + place] : summaries[token].runner_up) =
          expert;
    };
    for_each_largest(key, spec.num_experts, spec.top_k + has_smooth_load(), take, lanes);
  }

  template <class Lanes>
  CONCLAVE_PORTABLE void weigh(int64_t token, float* totals, Lanes lanes) const {
    const int64_t size = spec.num_experts;
    const float* probability = probabilities + token * size;
    const int32_t* winners = experts + token * spec.top_k;
    float share = 0;
    for (int64_t j = 0; j < spec.top_k; ++j) share += affinity(token, winners[j]);
    for (int64_t j = lanes.index(); j < spec.top_k; j += Lanes::count) {
      const float gate =
          affinity(token, winners[j]) / (spec.normalize_top_k ? share + least_gate_sum : 1);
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
    const float log_sum = summaries[token].log_sum;
    const float* score = scores + token * size;
    for (int64_t e = lanes.index(); e < size; e += Lanes::count) {
      totals[entropy * size + e] +=
          probability[e] *
          (log_sum - (is_elementwise() ? affinity_of(score[e], spec).log : score[e]));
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
    const int64_t size = spec.num_experts;
    const float n = counted();
    const float choices = n * static_cast<float>(spec.top_k);
    float balance = 0;
    float entropies = 0;
    for (int64_t e = lanes.index(); e < size; e += Lanes::count) {
      counts[e] = static_cast<int64_t>(totals[chosen * size + e]);
      entropies += totals[entropy * size + e];
      if (spec.balance_loss != BalanceLoss::switch_loss) continue;
      const float share =
          spec.load_shares ? spec.load_shares[e] : totals[chosen * size + e] / choices;
      derivatives[mass * size + e] = share * static_cast<float>(size) / n;
      balance += derivatives[mass * size + e] * totals[mass * size + e];
    }
    balance = lanes.sum(balance);
    entropies = lanes.sum(entropies);
    if (spec.balance_loss == BalanceLoss::importance_load) {
      balance = variation(mass, lanes);
      balance += variation(has_smooth_load() ? smooth_load : chosen, lanes);
    }
    if (lanes.index() == 0) {
      losses[0] = balance;
      losses[1] = totals[z_sum * size] / n;
      losses[2] = entropies / n;
    }
  }

  // The squared coefficient of variation of one row.
  template <class Lanes>
  [[nodiscard]] CONCLAVE_PORTABLE float variation(Statistic row, Lanes lanes) const {
    const int64_t size = spec.num_experts;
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

}  // namespace conclave::warp
