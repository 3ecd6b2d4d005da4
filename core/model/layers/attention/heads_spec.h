#pragma once

#include "core/model/layers/attention/rope_spec.h"
#include "core/model/layers/mixer_spec.h"

namespace conclave {

// What the kinds of attention layer share: causal softmax attention on given queries, keys and
// values, and the output projection. HeadsLayer computes it.
struct HeadsSpec {
  int64_t width;  // D
  int64_t heads;
  int64_t kv_heads;
  int64_t head_dim;
  int64_t value_dim;
  int64_t context_length;
  int64_t window;  // 0: none
  double scale;
  bool has_sinks;
  bool output_bias;
  bool has_gate;  // a sigmoid on each element of the heads' output
  RopeSpec rope;

  static HeadsSpec of(const ModelConfig& whole, int64_t layer);
  bool operator==(const HeadsSpec&) const = default;

  [[nodiscard]] int64_t qkv_width() const {
    return (heads + kv_heads) * head_dim + kv_heads * value_dim;
  }

  // The most positions that the pages of one sequence hold.
  [[nodiscard]] int64_t cached_positions() const;
  void declare(const Declarer& add) const;
  [[nodiscard]] LayerCost cost_per_token(bool on_gpu) const;
};

}  // namespace conclave
