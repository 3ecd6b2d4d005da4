#pragma once

#include "core/kernels/warp/router_args.h"

namespace conclave::warp {

// The logits' gradient, by the chain rule from the gates and both losses.
struct RouterBackward : RouterArgs {
  const float* derivatives;
  const float* d_gates;
  float* d_logits;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const int64_t end = smaller(tokens, (warp + 1) * tokens_per_warp);
    for (int64_t token = warp * tokens_per_warp; token < end; ++token) {
      // The scores' gradient is accumulated in the first E columns of `d_logits`.
      through_softmax(token, lanes);
      lanes.sync();
      if (is_elementwise()) through_logarithm(token, lanes);
      if (has_smooth_load()) through_rivals(token, lanes);
      through_noise(token, lanes);
    }
  }

  [[nodiscard]] CONCLAVE_PORTABLE float d_gate(int64_t choice) const {
    if (spec.balance_loss != BalanceLoss::importance_load) return d_gates[choice];
    return d_gates[choice] +
           spec.d_balance_loss * derivatives[mass * spec.num_experts + experts[choice]];
  }

  template <class Lanes>
  CONCLAVE_PORTABLE void through_softmax(int64_t token, Lanes lanes) const {
    const int64_t size = spec.num_experts;
    const int64_t first = token * spec.top_k;
    const float* probability = probabilities + token * size;
    float* d_score = d_logits + token * width();
    const auto d_probability = [&](int64_t e) {
      const bool counted = spec.balance_loss == BalanceLoss::switch_loss;
      return counted ? spec.d_balance_loss * derivatives[mass * size + e] : 0.0F;
    };
    float gate_mean = 0;
    for (int64_t j = first; j < first + spec.top_k; ++j) gate_mean += gates[j] * d_gate(j);
    float mean = 0;
    for (int64_t e = lanes.index(); e < size; e += Lanes::count) {
      mean += probability[e] * d_probability(e);
    }
    // Normalised gates are a softmax over the winners alone. Other gates depend on every expert's
    // score, unless the scoring is elementwise.
    mean = lanes.sum(mean) + (spec.normalize_top_k || is_elementwise() ? 0 : gate_mean);
    for (int64_t e = lanes.index(); e < size; e += Lanes::count) {
      d_score[e] = probability[e] * (d_probability(e) - mean);
    }
    lanes.sync();
    for (int64_t j = first + lanes.index(); j < first + spec.top_k; j += Lanes::count) {
      d_score[experts[j]] += gates[j] * (d_gate(j) - (spec.normalize_top_k ? gate_mean : 0));
    }
  }

  template <class Lanes>
  CONCLAVE_PORTABLE void through_logarithm(int64_t token, Lanes lanes) const {
    for (int64_t e = lanes.index(); e < spec.num_experts; e += Lanes::count) {
      d_logits[token * width() + e] *=
          affinity_of(scores[token * spec.num_experts + e], spec).log_slope;
    }
    lanes.sync();
  }

  // The gradient that reaches one expert through its smooth load.
  struct LoadGradient {
    float on_margin;   // the objective's derivative by (clean score - rival's score)
    float deviations;  // that margin in units of the noise scale
  };

  [[nodiscard]] CONCLAVE_PORTABLE LoadGradient load_gradient(int64_t token, int64_t e) const {
    const int64_t size = spec.num_experts;
    const float* clean = logits + token * width();
    const float scale = noise_scale(clean[size + e]);
    const float z = (clean[e] - scores[token * size + rival(token, e)]) / scale;
    const float density = 0.39894228F * expf(-0.5F * z * z);
    return {spec.d_balance_loss * derivatives[smooth_load * size + e] * density / scale, z};
  }

  template <class Lanes>
  CONCLAVE_PORTABLE void through_rivals(int64_t token, Lanes lanes) const {
    const int32_t runner_up = summaries[token].runner_up;
    float on_runner_up = 0;
    float on_last_winner = 0;
    for (int64_t e = lanes.index(); e < spec.num_experts; e += Lanes::count) {
      (rival(token, e) == runner_up ? on_runner_up : on_last_winner) +=
          load_gradient(token, e).on_margin;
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
    if (!spec.use_noisy_top_k && spec.d_z_loss == 0) return;
    const int64_t size = spec.num_experts;
    const float* clean = logits + token * width();
    float* d_clean = d_logits + token * width();
    const float log_sum = summaries[token].clean_log_sum;
    const float z_factor = spec.d_z_loss * 2 * log_sum / counted();
    for (int64_t e = lanes.index(); e < size; e += Lanes::count) {
      const LoadGradient load = has_smooth_load() ? load_gradient(token, e) : LoadGradient{0, 0};
      if (spec.use_noisy_top_k) {
        const float d_scale =
            noisy() ? d_clean[e] * noise(token, e) - load.on_margin * load.deviations : 0;
        d_clean[size + e] = d_scale * logistic(clean[size + e]);
      }
      d_clean[e] += load.on_margin + (z_factor == 0 ? 0 : z_factor * expf(clean[e] - log_sum));
    }
  }
};

}  // namespace conclave::warp
