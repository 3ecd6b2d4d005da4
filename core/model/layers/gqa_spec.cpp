#include "core/model/layers/gqa_spec.h"

namespace conclave {

void GqaSpec::declare(const Declarer& add) const {
  const std::vector<ParameterPart> parts{
      {"query", heads * head_dim}, {"key", kv_heads * head_dim}, {"value", kv_heads * head_dim}};
  add.matrix("qkv", {qkv_width(), width}, parts);
  if (qkv_bias) add.vector("qkv_bias", qkv_width(), 0, parts);
  if (qk_norm) {
    add.vector("query_norm", head_dim, 1);
    add.vector("key_norm", head_dim, 1);
  }
  add.matrix("output", {width, heads * head_dim});
}

LayerCost GqaSpec::cost_per_token(bool on_gpu) const {
  const int64_t attended = heads * head_dim;
  // On average a token meets half the context's keys, and as many values.
  const int64_t multiplied = (qkv_width() + attended) * width + attended * context_length;
  // A GPU also keeps the queries and keys after their norm and RoPE.
  const int64_t rotated = on_gpu ? (heads + kv_heads) * head_dim : 0;
  return {.flops = {.attention = flops_per_weight * multiplied},
          .saved = qkv_width() + attended + rotated};
}

}  // namespace conclave
