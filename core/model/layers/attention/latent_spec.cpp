#include "core/model/layers/attention/latent_spec.h"

namespace conclave {

void LatentSpec::declare(const Declarer& add) const {
  if (query_rank > 0) {
    add.projection("query_down", {query_rank, width});
    if (has_bias) add.vector("query_down_bias", query_rank, 0);
    add.vector("query_latent_norm", query_rank, 1);
    add.projection("query_up", {heads * head_dim, query_rank});
  } else {
    add.projection("query", {heads * head_dim, width});
  }
  add.projection("kv_down", {kv_rank + rope_dim, width});
  if (has_bias) add.vector("kv_down_bias", kv_rank + rope_dim, 0);
  add.vector("kv_latent_norm", kv_rank, 1);
  std::vector<ParameterPart> parts;
  for (int64_t head = 0; head < heads; ++head) {
    parts.insert(parts.end(), {{"key", plain_dim()}, {"value", value_dim}});
  }
  add.projection("kv_up", {heads * (plain_dim() + value_dim), kv_rank}, parts);
  HeadsSpec::declare(add);
}

LayerCost LatentSpec::cost_per_token(bool on_gpu) const {
  const int64_t queries =
      query_rank * width + heads * head_dim * (query_rank > 0 ? query_rank : width);
  const int64_t keys = (kv_rank + rope_dim) * width + heads * (plain_dim() + value_dim) * kv_rank;
  LayerCost cost{.flops = {.attention = flops_per_weight * (queries + keys)},
                 .saved = query_rank + kv_rank,
                 .saved_fp32 = query_rank + kv_rank};
  return cost += HeadsSpec::cost_per_token(on_gpu);
}

}  // namespace conclave
