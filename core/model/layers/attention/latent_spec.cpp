#include "core/model/layers/attention/latent_spec.h"

#include "core/util/text.h"

namespace conclave {

std::optional<LatentSpec> LatentSpec::at(const ModelConfig& model, int64_t layer) {
  if (model.kv_rank == 0) return {};
  return LatentSpec{HeadsSpec::of(model, layer), model.query_rank,       model.kv_rank,
                    model.rotary_size(),         model.rope_interleaved, model.qkv_bias};
}

void LatentSpec::check(const ModelConfig& model, const KeyConflict& conflict) {
  const auto refuse = [&](const char* key, const char* rule) {
    conflict(key, concat(rule, " latent attention (model.kv_rank)"));
  };
  if (model.kv_rank == 0) {
    if (model.query_rank > 0) refuse("model.query_rank", "needs");
    if (model.rope_interleaved) refuse("model.rope_interleaved", "needs");
    return;
  }
  if (model.qk_norm) refuse("model.qk_norm", "cannot be used with");
  if (model.attention_gate) refuse("model.attention_gate", "cannot be used with");
  if (model.value_norm) refuse("model.value_norm", "cannot be used with");
  if (model.qkv_clip > 0) refuse("model.qkv_clip", "cannot be used with");
  if (model.num_kv_heads != model.num_heads)
    refuse("model.num_kv_heads", "must equal model.num_heads with");
  if (model.rotary_size() == 0 || model.rotary_size() >= model.head_dim) {
    conflict("model.kv_rank", concat("needs model.positions: rope, and a model.rope_dim that ",
                                     "is less than model.head_dim (", model.head_dim, ")"));
  }
}

void LatentSpec::declare(const Declarer& add) const {
  if (query_rank > 0) {
    add.projection("query_down", {query_rank, width});
    if (has_bias) add.vector("query_down_bias", query_rank, 0);
    add.norm("query_latent_norm", query_rank);
    add.projection("query_up", {heads * head_dim, query_rank});
  } else {
    add.projection("query", {heads * head_dim, width});
  }
  add.projection("kv_down", {kv_rank + rope_dim, width});
  if (has_bias) add.vector("kv_down_bias", kv_rank + rope_dim, 0);
  add.norm("kv_latent_norm", kv_rank);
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
                 .saved = 2 * (query_rank + kv_rank)};
  cost += HeadsSpec::cost_per_token(on_gpu);
  cost.cached = cached_positions() * (rope_dim + kv_rank);
  return cost;
}

}  // namespace conclave
