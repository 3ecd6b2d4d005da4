#include "core/formats/gguf/architecture.h"

#include "core/formats/gguf/metadata.h"
#include "core/model/layers/attention/rope_spec.h"

namespace conclave {
namespace {

// llama.cpp tells a Mamba model's kinds of layer by which of their sizes are zero.
std::vector<int32_t> key_heads_by_layer(const ModelSpec& spec) {
  std::vector<int32_t> heads;
  for (const BlockSpec& block : spec.blocks) {
    const auto* attention = block.mixer ? std::get_if<GqaSpec>(&*block.mixer) : nullptr;
    heads.push_back(attention ? static_cast<int32_t>(attention->kv_heads) : 0);
  }
  return heads;
}

void describe_attention(const std::string& prefix, const ModelConfig& model,
                        GgufMetadata& metadata) {
  const bool is_latent = model.kv_rank > 0;
  metadata.whole(prefix + "head_count", model.num_heads);
  // llama.cpp runs latent attention as one head of keys and values, which are the latent itself.
  metadata.whole(prefix + "head_count_kv", is_latent ? 1 : model.num_kv_heads);
  metadata.whole(prefix + "key_length",
                 is_latent ? model.kv_rank + model.rope_dim : model.head_dim);
  metadata.whole(prefix + "value_length", is_latent ? model.kv_rank : model.head_dim);
  metadata.real(prefix + "layer_norm_rms_epsilon", model.norm_eps);
  if (model.sliding_window > 0) metadata.whole(prefix + "sliding_window", model.sliding_window);
  if (!is_latent) return;
  metadata.whole(prefix + "key_length_mla", model.head_dim);
  metadata.whole(prefix + "value_length_mla", model.value_size());
  metadata.whole(prefix + "q_lora_rank", model.query_rank);
  metadata.whole(prefix + "kv_lora_rank", model.kv_rank);
}

void describe_rope(const std::string& prefix, const ModelConfig& model, GgufMetadata& metadata) {
  const RopeConfig& rope = model.rope;
  metadata.real(prefix + "freq_base", model.rope_theta);
  metadata.whole(prefix + "dimension_count", model.rotary_size());
  if (rope.scaling != RopeScaling::linear && rope.scaling != RopeScaling::yarn) return;
  metadata.text(prefix + "scaling.type", rope.scaling == RopeScaling::yarn ? "yarn" : "linear");
  metadata.real(prefix + "scaling.factor", rope.factor);
  if (rope.scaling != RopeScaling::yarn) return;
  metadata.whole(prefix + "scaling.original_context_length", rope.original_context);
  if (model.kv_rank > 0)
    metadata.real(prefix + "scaling.yarn_log_multiplier", 0.1 * rope.mscale_all_dim);
}

void describe_experts(const std::string& prefix, const Config& config, GgufMetadata& metadata) {
  const MoeConfig& moe = config.moe;
  metadata.whole(prefix + "expert_feed_forward_length", moe.expert_dim);
  metadata.whole(prefix + "expert_count", moe.num_experts);
  metadata.whole(prefix + "expert_used_count", moe.top_k);
  if (moe.latent_dim > 0) metadata.whole(prefix + "moe_latent_size", moe.latent_dim);
  if (moe.shared_experts > 0)
    metadata.whole(prefix + "expert_shared_feed_forward_length", moe.shared_width());
  if (moe.scoring != Scoring::sigmoid) return;
  constexpr int64_t sigmoid = 2;
  const bool has_groups = moe.top_groups < moe.num_groups;
  metadata.whole(prefix + "expert_gating_func", sigmoid);
  metadata.whole(prefix + "leading_dense_block_count", std::ssize(config.model.dense_layers));
  metadata.whole(prefix + "expert_shared_count", ceil_div(moe.shared_width(), moe.expert_dim));
  metadata.real(prefix + "expert_weights_scale", moe.routing_scale);
  metadata.flag(prefix + "expert_weights_norm", moe.normalize_top_k);
  metadata.whole(prefix + "expert_group_count", has_groups ? moe.num_groups : 1);
  metadata.whole(prefix + "expert_group_used_count", has_groups ? moe.top_groups : 1);
}

void describe_recurrence(const std::string& prefix, const RecurrentShape& shape,
                         GgufMetadata& metadata) {
  metadata.whole(prefix + "ssm.conv_kernel", shape.taps);
  metadata.whole(prefix + "ssm.state_size", shape.key_dim);
  metadata.whole(prefix + "ssm.group_count", shape.key_heads);
  metadata.whole(prefix + "ssm.time_step_rank", shape.heads);
  metadata.whole(prefix + "ssm.inner_size", shape.value_width());
}

void describe_delta_net(const std::string& prefix, const ModelConfig& model,
                        GgufMetadata& metadata) {
  describe_recurrence(prefix, RecurrentSpec::shape_of(model, Recurrence::delta), metadata);
  metadata.whole(prefix + "full_attention_interval", attention_interval(model));
  // RoPE's pairs for an image's time, height and width. Text gives all three the same position.
  metadata.list(prefix + "rope.dimension_sections", GgufValue::i32, std::vector{11, 11, 10, 0});
}

void describe_mamba(const std::string& prefix, const Config& config, GgufMetadata& metadata) {
  const ModelSpec spec(config);
  const ModelConfig& model = spec.model;
  describe_recurrence(prefix,
                      model.recurrent.mamba_layers.empty()
                          ? RecurrentShape{Recurrence::mamba, 2, 1, 1, model.emb_dim, 4}
                          : RecurrentSpec::shape_of(model, Recurrence::mamba),
                      metadata);
  metadata.flag(prefix + "rope.scaling.finetuned", model.positions == Positions::rope);
  metadata.list(prefix + "attention.head_count_kv", GgufValue::i32, key_heads_by_layer(spec));
  if (model.mixer_only_layers.empty()) return;
  std::vector<int32_t> widths(model.num_layers, static_cast<int32_t>(config.moe.expert_dim));
  for (const int64_t layer : model.mixer_only_layers) widths[layer] = 0;
  metadata.list(prefix + "feed_forward_length", GgufValue::i32, widths);
}

// The usual keys are for the layers without a window.
void describe_gemma(const std::string& prefix, const Config& config, GgufMetadata& metadata) {
  const ModelConfig& model = config.model;
  const ModelConfig full = as_in_layer(model, model.num_layers - 1);
  for (const char* key :
       {"attention.key_length", "attention.value_length", "rope.dimension_count"}) {
    metadata.whole(prefix + key, full.head_dim);
    metadata.whole(concat(prefix, key, "_swa"), model.head_dim);
  }
  metadata.real(prefix + "rope.freq_base", full.rope_theta);
  metadata.real(prefix + "rope.freq_base_swa", model.rope_theta);
  metadata.list(prefix + "attention.head_count_kv", GgufValue::i32,
                key_heads_by_layer(ModelSpec(config)));
  std::vector<uint8_t> slides(model.num_layers, model.sliding_window > 0 ? 1 : 0);
  for (const int64_t layer : model.full_attention_layers) slides[layer] = 0;
  metadata.list(prefix + "attention.sliding_window_pattern", GgufValue::boolean, slides);
  metadata.whole(prefix + "attention.sliding_window", std::max<int64_t>(1, model.sliding_window));
  metadata.whole(prefix + "attention.shared_kv_layers", 0);
  metadata.whole(prefix + "embedding_length_per_layer_input", 0);
  metadata.real(prefix + "final_logit_softcapping", model.logit_cap);
  if (config.moe.shared_experts > 0)
    metadata.whole(prefix + "feed_forward_length", config.moe.shared_width());
}

}  // namespace

int64_t attention_interval(const ModelConfig& model) {
  int64_t layer = 0;
  while (std::ranges::binary_search(model.recurrent.delta_layers, layer)) ++layer;
  return layer + 1;
}

void describe_architecture(std::string_view architecture, bool is_dense, const Config& config,
                           GgufMetadata& metadata) {
  const std::string prefix = concat(architecture, ".");
  const ModelConfig& model = config.model;
  metadata.whole(prefix + "vocab_size", model.vocab_size);
  metadata.whole(prefix + "block_count", model.num_layers);
  metadata.whole(prefix + "context_length", model.context_length);
  metadata.whole(prefix + "embedding_length", model.emb_dim);
  metadata.whole(prefix + "feed_forward_length",
                 model.dense_layers.empty() ? config.moe.expert_dim : model.dense_width());
  if (!is_dense) describe_experts(prefix, config, metadata);
  describe_rope(prefix + "rope.", model, metadata);
  describe_attention(prefix + "attention.", model, metadata);
  if (has_delta_net(architecture)) describe_delta_net(prefix, model, metadata);
  if (architecture == "granitehybrid" || architecture.starts_with("nemotron_h"))
    describe_mamba(prefix, config, metadata);
  if (architecture == "gemma4") describe_gemma(prefix, config, metadata);
  if (!architecture.starts_with("granite")) return;
  metadata.real(prefix + "embedding_scale", model.embedding_multiplier);
  metadata.real(prefix + "residual_scale", model.residual_multiplier);
  metadata.real(prefix + "logit_scale", model.logits_divisor);
  metadata.real(prefix + "attention.scale", attention_scale(model));
}

std::vector<float> rope_divisors(std::string_view architecture, const ModelConfig& model) {
  if (architecture == "gemma4") {
    const RopeSpec rope = RopeSpec::in_layer(model, model.num_layers - 1);
    std::vector<float> divisors;
    divisors.reserve(rope.frequencies.size());
    for (const double frequency : rope.frequencies) divisors.push_back(frequency > 0 ? 1 : 1e30F);
    return divisors;
  }
  if (model.rope.scaling != RopeScaling::llama3) return {};
  ModelConfig plain = model;
  plain.rope = {};
  const std::vector<double> before = rope_frequencies(plain);
  const std::vector<double> after = rope_frequencies(model);
  std::vector<float> divisors(before.size());
  for (size_t i = 0; i < before.size(); ++i) divisors[i] = static_cast<float>(before[i] / after[i]);
  return divisors;
}

}  // namespace conclave
