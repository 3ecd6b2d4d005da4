#include "core/model/layers/attention/gqa_spec.h"

#include "core/util/text.h"

namespace conclave {

std::optional<GqaSpec> GqaSpec::at(const ModelConfig& model, int64_t layer) {
  return GqaSpec{HeadsSpec::of(model, layer),
                 model.qkv_bias,
                 model.qk_norm,
                 model.qk_norm_scope,
                 model.norm_eps,
                 model.qkv_clip,
                 model.value_norm,
                 as_in_layer(model, layer).full.keys_as_values};
}

void GqaSpec::check(const ModelConfig& model, const KeyConflict& conflict) {
  const auto check_heads = [&](const char* key, int64_t heads) {
    if (heads == 0 || model.num_heads % heads == 0) return;
    conflict(key, concat("is ", heads, ", which does not divide model.num_heads (", model.num_heads,
                         ")"));
  };
  check_heads("model.num_kv_heads", model.num_kv_heads);
  const FullAttentionConfig& full = model.full;
  check_heads("model.full_kv_heads", full.kv_heads);
  const auto need = [&](bool is_set, const char* key, bool holds, const char* what) {
    if (is_set && !holds) conflict(key, concat("needs ", what));
  };
  const bool has_rope = model.positions == Positions::rope;
  for (const auto& [is_set, key] : {std::pair{full.head_dim > 0, "model.full_head_dim"},
                                    {full.kv_heads > 0, "model.full_kv_heads"},
                                    {full.rope_theta > 0, "model.full_rope_theta"},
                                    {full.rope_share < 1, "model.full_rope_share"},
                                    {full.keys_as_values, "model.full_keys_as_values"}}) {
    need(is_set, key, !model.full_attention_layers.empty(), "model.full_attention_layers");
    need(is_set, key, model.kv_rank == 0, "attention that is not latent (model.kv_rank)");
  }
  need(full.rope_theta > 0, "model.full_rope_theta", has_rope, "model.positions: rope");
  need(full.rope_theta > 0 && model.rope.scaling == RopeScaling::yarn, "model.full_rope_theta",
       full.rope_theta > 1, "to be above 1 with model.rope_scaling: yarn");
  need(full.rope_share < 1, "model.full_rope_share", has_rope, "model.positions: rope");
  need(full.head_dim > 0 && has_rope, "model.full_head_dim",
       model.rope_dim > 0 ? full.head_dim >= model.rope_dim : full.head_dim % 2 == 0,
       model.rope_dim > 0 ? "to be at least model.rope_dim" : "to be even for RoPE");
  need(full.keys_as_values, "model.full_keys_as_values",
       model.value_dim == 0 ||
           model.value_dim == (full.head_dim > 0 ? full.head_dim : model.head_dim),
       "values as large as the keys; leave out model.value_dim");
}

std::vector<ParameterPart> GqaSpec::parts() const {
  std::vector<ParameterPart> all{{"query", heads * (head_dim + (has_gate ? value_dim : 0))},
                                 {"key", kv_heads * head_dim}};
  if (!keys_as_values) all.push_back({"value", kv_heads * value_dim});
  return all;
}

int64_t GqaSpec::projected_width() const {
  return qkv_width() + ((has_gate ? heads : 0) - (keys_as_values ? kv_heads : 0)) * value_dim;
}

void GqaSpec::declare(const Declarer& add) const {
  add.projection("qkv", {projected_width(), width}, parts()).has_adapter_per_part = true;
  if (qkv_bias) add.vector("qkv_bias", projected_width(), 0, parts());
  if (qk_norm) {
    const bool is_wide = norm_scope == NormScope::width;
    add.norm("query_norm", (is_wide ? heads : 1) * head_dim);
    add.norm("key_norm", (is_wide ? kv_heads : 1) * head_dim);
  }
  HeadsSpec::declare(add);
}

LayerCost GqaSpec::cost_per_token(bool on_gpu) const {
  LayerCost cost{.flops = {.attention = flops_per_weight * projected_width() * width},
                 .saved = (has_separate_norms() ? (heads + kv_heads) * head_dim : 0) +
                          (value_norm ? kv_heads * value_dim : 0)};
  return cost += HeadsSpec::cost_per_token(on_gpu);
}

}  // namespace conclave
