#pragma once

#include "core/kernels/warp/router_args.h"

namespace conclave::warp {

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
      if (is_sigmoid()) through_logarithm(token, lanes);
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
    // Normalised gates are a softmax over the winners alone; plain ones involve every expert,
    // unless they are sigmoids.
    mean = lanes.sum(mean) + (spec.normalize || is_sigmoid() ? 0 : gate_mean);
    for (int64_t e = lanes.index(); e < size; e += Lanes::count) {
      d_score[e] = probability[e] * (d_probability(e) - mean);
    }
    lanes.sync();
    for (int64_t j = first + lanes.index(); j < first + spec.top_k; j += Lanes::count) {
      d_score[experts[j]] += gates[j] * (d_gate(j) - (spec.normalize ? gate_mean : 0));
    }
  }

  template <class Lanes>
  CONCLAVE_PORTABLE void through_logarithm(int64_t token, Lanes lanes) const {
    for (int64_t e = lanes.index(); e < spec.experts; e += Lanes::count) {
      d_logits[token * width() + e] *= logistic(-scores[token * spec.experts + e]);
    }
    lanes.sync();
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
        d_clean[size + e] = d_scale * logistic(clean[size + e]);
      }
      d_clean[e] += pull.on_margin + (z_factor == 0 ? 0 : z_factor * expf(clean[e] - log_sum));
    }
  }
};

}  // namespace conclave::warp
