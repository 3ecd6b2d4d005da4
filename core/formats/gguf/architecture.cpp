#include "core/formats/gguf/architecture.h"

#include "core/formats/gguf/metadata.h"
#include "core/model/layers/attention/rope_spec.h"

namespace conclave {
namespace {

// Keeps the first rule that is broken.
struct Rules {
  std::string fault;

  template <class... Parts>
  void unless(bool holds, const Parts&... parts) {
    if (fault.empty() && !holds) fault = concat(parts...);
  }
};

void check_rope(std::string_view architecture, const ModelConfig& model, Rules& rules) {
  const RopeConfig& rope = model.rope;
  const RopeConfig usual;
  rules.unless(rope.scaling != RopeScaling::llama3 || architecture == "llama",
               "model.rope_scaling is llama3");
  if (rope.scaling != RopeScaling::yarn) return;
  rules.unless(rope.beta_fast == usual.beta_fast, "model.rope_beta_fast is ", rope.beta_fast);
  rules.unless(rope.beta_slow == usual.beta_slow, "model.rope_beta_slow is ", rope.beta_slow);
  rules.unless(rope.attention_factor == 0, "model.rope_attention_factor is ",
               rope.attention_factor);
  const bool has_usual_magnitude = architecture == "deepseek2"
                                       ? rope.mscale == rope.mscale_all_dim
                                       : rope.mscale == 0 || rope.mscale_all_dim == 0;
  rules.unless(has_usual_magnitude, "model.rope_mscale is ", rope.mscale,
               " and model.rope_mscale_all_dim is ", rope.mscale_all_dim);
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
  if (moe.shared_gate)
    metadata.whole(prefix + "expert_shared_feed_forward_length", moe.shared_width());
  if (moe.scoring != Scoring::sigmoid) return;
  constexpr int64_t sigmoid = 2;
  const bool has_groups = moe.top_groups < moe.num_groups;
  metadata.whole(prefix + "expert_gating_func", sigmoid);
  metadata.whole(prefix + "leading_dense_block_count", std::ssize(config.model.dense_layers));
  metadata.whole(prefix + "expert_shared_count", moe.shared_width() / moe.expert_dim);
  metadata.real(prefix + "expert_weights_scale", moe.routing_scale);
  metadata.flag(prefix + "expert_weights_norm", moe.normalize_top_k);
  metadata.whole(prefix + "expert_group_count", has_groups ? moe.num_groups : 1);
  metadata.whole(prefix + "expert_group_used_count", has_groups ? moe.top_groups : 1);
}

}  // namespace

std::string setting_that_llama_cpp_lacks(std::string_view architecture, const Config& config) {
  const ModelConfig& model = config.model;
  const MoeConfig& moe = config.moe;
  Rules rules;
  rules.unless(moe.num_experts <= 512, "moe.num_experts is over 512");
  rules.unless(model.num_layers <= 512, "model.num_layers is over 512");
  rules.unless(moe.top_groups == moe.num_groups || moe.num_groups < moe.num_experts,
               "moe.num_groups leaves one expert in a group");
  check_rope(architecture, model, rules);
  if (architecture == "olmoe" || architecture == "qwen2moe") {
    rules.unless(!moe.normalize_top_k || moe.top_k == moe.num_experts,
                 "moe.normalize_top_k is true");
    rules.unless(model.head_dim * model.num_heads == model.emb_dim, "model.head_dim is ",
                 model.head_dim, " and not model.emb_dim over model.num_heads");
  }
  if (architecture == "olmoe") {
    rules.unless(model.num_kv_heads == model.num_heads,
                 "model.num_kv_heads is less than model.num_heads");
  }
  if (architecture == "deepseek2") {  // it takes a model of this depth for DeepSeek-V2-Lite
    rules.unless(model.query_rank == 0 || (model.num_layers != 26 && model.num_layers != 27),
                 "model.query_rank is ", model.query_rank, " with ", model.num_layers, " layers");
  }
  if (architecture == "gpt-oss") {
    std::vector<int64_t> odd;
    for (int64_t layer = 1; layer < model.num_layers; layer += 2) odd.push_back(layer);
    rules.unless(model.sliding_window > 0, "model.sliding_window is 0");
    rules.unless(model.full_attention_layers == odd,
                 "model.full_attention_layers is not the odd layers");
  }
  return rules.fault;
}

std::vector<std::string> settings_that_llama_cpp_changes(const Config& config) {
  const ModelConfig& model = config.model;
  std::vector<std::string> warnings;
  if (model.rope.scaling == RopeScaling::yarn && !model.rope.truncate) {
    warnings.emplace_back(
        "model.rope_truncate is false, but llama.cpp always rounds YaRN's bounds, so its logits "
        "will differ");
  }
  if (model.kv_rank > 0 && model.norm_eps != LatentSpec::norm_eps) {
    warnings.push_back(concat("llama.cpp normalises the latents with model.norm_eps (",
                              model.norm_eps, ") and not ", LatentSpec::norm_eps,
                              ", so its logits will differ a little"));
  }
  return warnings;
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
  if (architecture != "granitemoe") return;
  metadata.real(prefix + "embedding_scale", model.embedding_multiplier);
  metadata.real(prefix + "residual_scale", model.residual_multiplier);
  metadata.real(prefix + "logit_scale", model.logits_divisor);
  metadata.real(prefix + "attention.scale", attention_scale(model));
}

std::vector<float> rope_divisors(const ModelConfig& model) {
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
