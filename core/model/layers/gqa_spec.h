#pragma once

#include "core/model/catalogue.h"
#include "core/model/layers/cost.h"

namespace conclave {

// The shape of a causal grouped-query attention layer. GqaLayer computes it.
struct GqaSpec {
  int64_t width;  // D
  int64_t heads;
  int64_t kv_heads;
  int64_t head_dim;
  int64_t context_length;
  bool qkv_bias;
  bool qk_norm;
  double norm_eps;

  bool operator==(const GqaSpec&) const = default;

  [[nodiscard]] int64_t qkv_width() const { return (heads + 2 * kv_heads) * head_dim; }

  void declare(const Declarer& add) const;
  [[nodiscard]] LayerCost cost_per_token(bool on_gpu) const;
};

}  // namespace conclave
