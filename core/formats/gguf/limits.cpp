// The settings that llama.cpp's architectures cannot have, or treat in their own way.

#include "core/formats/gguf/architecture.h"
#include "core/model/spec.h"
#include "core/util/text.h"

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

void check_recurrence(std::string_view architecture, const ModelConfig& model, Rules& rules) {
  const RecurrentShape shape = RecurrentSpec::shape_of(model, Recurrence::delta);
  if (has_delta_net(architecture)) {
    const int64_t interval = attention_interval(model);
    rules.unless(
        std::ssize(model.recurrent.delta_layers) ==
                model.num_layers - model.num_layers / interval &&
            std::ranges::none_of(model.recurrent.delta_layers,
                                 [&](int64_t layer) { return (layer + 1) % interval == 0; }),
        "model.delta_layers leaves attention at uneven intervals");
    rules.unless(shape.key_dim == shape.value_dim, "model.recurrent_key_dim is ", shape.key_dim,
                 " and not model.recurrent_value_dim");
  }
  rules.unless(model.recurrent.mamba_layers.empty() || model.recurrent.conv_bias,
               "model.recurrent_conv_bias is false");
  if (architecture == "granitehybrid" && !model.recurrent.mamba_layers.empty()) {
    rules.unless(
        shape.value_width() == 2 * model.emb_dim,
        "model.recurrent_heads times model.recurrent_value_dim is not twice model.emb_dim");
  }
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
  check_recurrence(architecture, model, rules);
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
    rules.unless(
        model.dense_layers.empty() || model.dense_layers.back() < std::ssize(model.dense_layers),
        "model.dense_layers is not the first layers");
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

}  // namespace conclave
