#include "core/model/layers/attention/rope_spec.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace conclave {
namespace {

constexpr double turn = 2 * std::numbers::pi;

double yarn_magnitude(const RopeConfig& rope, double weight) {
  return rope.factor <= 1 ? 1 : 1 + 0.1 * weight * std::log(rope.factor);
}

// How far a pair is slowed by the scaling's factor: 0 for not at all, and 1 for in full.
double slowed_share(const ModelConfig& model, int64_t pair, double frequency) {
  const RopeConfig& rope = model.rope;
  const auto context = static_cast<double>(rope.original_context);
  if (rope.scaling == RopeScaling::llama3) {
    const double above = context * frequency / turn - rope.low_freq_factor;
    return 1 - std::clamp(above / (rope.high_freq_factor - rope.low_freq_factor), 0.0, 1.0);
  }
  if (rope.scaling != RopeScaling::yarn) return rope.scaling == RopeScaling::linear ? 1 : 0;
  const auto size = static_cast<double>(model.rotary_size());
  const auto pair_that_turns = [&](double times) {
    return size * std::log(context / (turn * times)) / (2 * std::log(model.rope_theta));
  };
  double low = pair_that_turns(rope.beta_fast);
  double high = pair_that_turns(rope.beta_slow);
  low = std::max(rope.truncate ? std::floor(low) : low, 0.0);
  high = std::min(rope.truncate ? std::ceil(high) : high, size - 1);
  if (low == high) high += 0.001;
  return std::clamp((static_cast<double>(pair) - low) / (high - low), 0.0, 1.0);
}

}  // namespace

ModelConfig as_in_layer(ModelConfig model, int64_t layer) {
  if (std::ranges::binary_search(model.full_attention_layers, layer)) {
    model.sliding_window = 0;
  } else {
    model.full = {};
  }
  if (model.full.head_dim > 0) model.head_dim = model.full.head_dim;
  if (model.full.kv_heads > 0) model.num_kv_heads = model.full.kv_heads;
  if (model.full.rope_theta > 0) model.rope_theta = model.full.rope_theta;
  return model;
}

RopeSpec RopeSpec::in_layer(const ModelConfig& model, int64_t layer) {
  const ModelConfig own = as_in_layer(model, layer);
  std::vector<double> frequencies = rope_frequencies(own);
  const auto turning =
      static_cast<int64_t>(own.full.rope_share * static_cast<double>(own.rotary_size())) / 2;
  std::fill(frequencies.begin() + turning, frequencies.end(), 0);
  return {frequencies, rope_magnitude(own.rope)};
}

std::vector<double> rope_frequencies(const ModelConfig& model) {
  const int64_t pairs = model.rotary_size() / 2;
  std::vector<double> frequencies(pairs);
  for (int64_t i = 0; i < pairs; ++i) {
    const double plain =
        std::pow(model.rope_theta, -static_cast<double>(i) / static_cast<double>(pairs));
    const double share = slowed_share(model, i, plain);
    frequencies[i] = plain * (1 - share + share / model.rope.factor);
  }
  return frequencies;
}

double rope_magnitude(const RopeConfig& rope) {
  if (rope.scaling != RopeScaling::yarn) return 1;
  if (rope.attention_factor > 0) return rope.attention_factor;
  if (rope.mscale == 0 || rope.mscale_all_dim == 0) return yarn_magnitude(rope, 1);
  return yarn_magnitude(rope, rope.mscale) / yarn_magnitude(rope, rope.mscale_all_dim);
}

double attention_scale(const ModelConfig& model) {
  if (model.attention_scale > 0) return model.attention_scale;
  const bool has_yarn_factor = model.kv_rank > 0 && model.rope.scaling == RopeScaling::yarn;
  const double factor = has_yarn_factor ? yarn_magnitude(model.rope, model.rope.mscale_all_dim) : 1;
  return factor * factor / std::sqrt(static_cast<double>(model.head_dim));
}

}  // namespace conclave
