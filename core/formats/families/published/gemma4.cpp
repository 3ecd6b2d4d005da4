// Gemma 4, with and without experts. Its layers without a window have heads and a RoPE of their
// own.

#include "core/formats/families/common_names.h"
#include "core/formats/families/common_settings.h"
#include "core/formats/families/family.h"
#include "core/model/layers/attention/rope_spec.h"

namespace conclave {
namespace {

bool is_dense_gemma4(const ConfigFile& file) { return !file.flag("enable_moe_block", false); }

// The newest transformers has these for each layer, and earlier ones once.
void read_full_heads(const ConfigFile& file, ModelConfig& model) {
  FullAttentionConfig& full = model.full;
  if (file.get("per_layer_config").is_null()) {
    full.head_dim = file.whole("global_head_dim", 1, 1 << 12, 512);
    if (full.keys_as_values)
      full.kv_heads = file.whole("num_global_key_value_heads", 0, 1 << 10, 0);
    return;
  }
  const nlohmann::json layers = file.get("per_layer_config");
  std::vector<int64_t> numbers;
  for (const auto& [number, own] : layers.items()) {
    if (own.empty()) continue;
    const ConfigFile layer = file.section("per_layer_config").section(number);
    const FullAttentionConfig before = full;
    full.head_dim = layer.whole("head_dim", 1, 1 << 12, model.head_dim);
    full.kv_heads = layer.whole("num_key_value_heads", 1, 1 << 10, model.num_kv_heads);
    if (own.size() > own.count("head_dim") + own.count("num_key_value_heads") ||
        (!numbers.empty() && full != before))
      file.unsupported("per_layer_config", layers);
    numbers.push_back(std::strtol(number.c_str(), nullptr, 10));
  }
  std::ranges::sort(numbers);
  if (!numbers.empty() && numbers != model.full_attention_layers)
    file.unsupported("per_layer_config", layers);
}

void read_gemma4_rope(const ConfigFile& file, ModelConfig& model) {
  file.require("rope_scaling", nullptr);
  model.full.rope_theta = 1e6;
  model.full.rope_share = 0.25;
  if (file.get("rope_parameters").is_null()) return;
  const ConfigFile sliding = file.section("rope_parameters").section("sliding_attention");
  sliding.require("rope_type", "default");
  model.rope_theta = sliding.real("rope_theta");
  const ConfigFile full = file.section("rope_parameters").section("full_attention");
  model.full.rope_theta = full.real("rope_theta");
  model.full.rope_share = 1;
  if (full.get("rope_type") == "default") return;
  full.require("rope_type", "proportional");
  full.require("factor", 1);
  model.full.rope_share = full.real("partial_rotary_factor", 1);
}

Config read_gemma4_dense(const ConfigFile& file) {
  file.require("hidden_activation", "gelu_pytorch_tanh");
  file.require("num_kv_shared_layers", 0);
  if (const auto width = file.get("hidden_size_per_layer_input", 256);
      width != 0 && !file.is_null("hidden_size_per_layer_input"))
    file.unsupported("hidden_size_per_layer_input", width);
  file.require("use_bidirectional_attention", "vision");  // which leaves text causal
  Config config = read_common(file.without("hidden_act").without("rope_parameters"),
                              {.head_dim = 256, .kv_heads = 4});
  ModelConfig& model = config.model;
  model.tie_embeddings = file.flag("tie_word_embeddings", true);
  model.qk_norm = model.value_norm = model.post_norms = model.layer_scalars = true;
  model.attention_scale = 1;
  model.embedding_multiplier = std::sqrt(static_cast<double>(model.emb_dim));
  model.round_embedding_multiplier = true;
  model.logit_cap = file.real("final_logit_softcapping", 0);
  read_attention_bias(file, false, model);

  const int64_t window = file.whole("sliding_window", 1, 1 << 30, 512);
  read_windows(file, window, [](int64_t layer) { return (layer + 1) % 6 != 0; }, model);
  // The last layer never has a window, and the others are listed even if none of them has.
  std::vector<int64_t>& full = model.full_attention_layers;
  for (int64_t layer = 0; layer < model.num_layers; ++layer) {
    const bool is_full = model.sliding_window == 0 || layer == model.num_layers - 1;
    if (is_full && (full.empty() || full.back() < layer)) full.push_back(layer);
  }
  model.sliding_window = window;
  model.full.keys_as_values = file.flag("attention_k_eq_v", false);
  read_full_heads(file, model);
  read_gemma4_rope(file, model);
  config.moe.activation = Activation::geglu;
  config.moe.expert_dim = file.whole("intermediate_size", 1, 1 << 18);
  return config;
}

Json write_gemma4_dense(const Config& config) {
  const ModelConfig& model = config.model;
  const ModelConfig last = as_in_layer(model, model.num_layers - 1);
  Json fields =
      merged({write_common(config, "gemma4_text", "Gemma4ForCausalLM"),
              write_layer_types(model),
              {{"hidden_activation", "gelu_pytorch_tanh"},
               {"hidden_size_per_layer_input", 0},
               {"num_kv_shared_layers", 0},
               {"attention_bias", has_attention_bias(model)},
               {"sliding_window", model.sliding_window > 0 ? model.sliding_window : 512},
               {"final_logit_softcapping", model.logit_cap > 0 ? Json(model.logit_cap) : Json()},
               {"attention_k_eq_v", model.full.keys_as_values},
               {"global_head_dim", last.head_dim},
               {"num_global_key_value_heads", last.num_kv_heads},
               {"enable_moe_block", false},
               {"intermediate_size", config.moe.expert_dim}}});
  fields["rope_parameters"] = {
      {"sliding_attention", {{"rope_type", "default"}, {"rope_theta", model.rope_theta}}},
      {"full_attention",
       {{"rope_type", "proportional"},
        {"partial_rotary_factor", model.full.rope_share},
        {"rope_theta", last.rope_theta}}}};
  for (const char* key : {"hidden_act", "rope_theta", "rope_scaling"}) fields.erase(key);
  if (model.full.keys_as_values || last.num_kv_heads == model.num_kv_heads) return fields;
  for (const int64_t layer : model.full_attention_layers) {
    fields["per_layer_config"][std::to_string(layer)] = {
        {"head_dim", last.head_dim}, {"num_key_value_heads", last.num_kv_heads}};
  }
  return fields;
}

// The dense layer's MLP becomes a shared expert.
Config read_gemma4(const ConfigFile& file) {
  Config config = read_gemma4_dense(file);
  MoeConfig& moe = config.moe;
  moe.shared_experts = 1;
  moe.shared_dim = moe.expert_dim;
  moe.num_experts = file.whole("num_experts", 1, 1 << 14);
  moe.top_k = file.whole("top_k_experts", 1, 1 << 14);
  moe.expert_dim = file.whole("moe_intermediate_size", 1, 1 << 18);
  moe.router_norm = moe.branch_norms = moe.expert_scales = true;
  return config;
}

Json write_gemma4(const Config& config) {
  const MoeConfig& moe = config.moe;
  return merged({write_gemma4_dense(config),
                 {{"enable_moe_block", true},
                  {"num_experts", moe.num_experts},
                  {"top_k_experts", moe.top_k},
                  {"moe_intermediate_size", moe.expert_dim},
                  {"intermediate_size", std::clamp<int64_t>(moe.shared_width(), 1, 1 << 18)}}});
}

// clang-format off
NameRows hf_gemma4_block() {
  return {
      {"layers.{layer}.attention_output_norm", "", "model.layers.{layer}.post_attention_layernorm.weight"},
      {"layers.{layer}.moe_output_norm",       "", "model.layers.{layer}.post_feedforward_layernorm.weight"},
      {"layers.{layer}.scalar",                "", "model.layers.{layer}.layer_scalar"}};
}

NameRows hf_gemma4_experts() {
  return {
      {"layers.{layer}.moe.shared.norm",        "",       "model.layers.{layer}.pre_feedforward_layernorm.weight"},
      {"layers.{layer}.moe.shared.up",          "gate",   "model.layers.{layer}.mlp.gate_proj.weight"},
      {"layers.{layer}.moe.shared.up",          "up",     "model.layers.{layer}.mlp.up_proj.weight"},
      {"layers.{layer}.moe.shared.down",        "",       "model.layers.{layer}.mlp.down_proj.weight"},
      {"layers.{layer}.moe.shared.output_norm", "",       "model.layers.{layer}.post_feedforward_layernorm_1.weight"},
      {"layers.{layer}.moe.router",             "scores", "model.layers.{layer}.router.proj.weight"},
      {"layers.{layer}.moe.router_norm",        "",       "model.layers.{layer}.router.scale"},
      {"layers.{layer}.moe.expert_scales",      "",       "model.layers.{layer}.router.per_expert_scale"},
      {"layers.{layer}.moe.experts.up",         "",       "model.layers.{layer}.experts.gate_up_proj"},
      {"layers.{layer}.moe.experts.down",       "",       "model.layers.{layer}.experts.down_proj"},
      {"layers.{layer}.moe.output_norm",        "",       "model.layers.{layer}.post_feedforward_layernorm_2.weight"}};
}

NameRows gguf_gemma4_block() {
  return {
      {"layers.{layer}.attention_output_norm", "", "blk.{layer}.post_attention_norm.weight"},
      {"layers.{layer}.moe_output_norm",       "", "blk.{layer}.post_ffw_norm.weight"},
      {"layers.{layer}.scalar",                "", "blk.{layer}.layer_output_scale.weight"}};
}

NameRows gguf_gemma4_experts() {
  return {
      {"layers.{layer}.moe.shared.norm",        "",       "blk.{layer}.ffn_norm.weight"},
      {"layers.{layer}.moe.shared.up",          "gate",   "blk.{layer}.ffn_gate.weight"},
      {"layers.{layer}.moe.shared.up",          "up",     "blk.{layer}.ffn_up.weight"},
      {"layers.{layer}.moe.shared.down",        "",       "blk.{layer}.ffn_down.weight"},
      {"layers.{layer}.moe.shared.output_norm", "",       "blk.{layer}.post_ffw_norm_1.weight"},
      {"layers.{layer}.moe.router",             "scores", "blk.{layer}.ffn_gate_inp.weight"},
      {"layers.{layer}.moe.router_norm",        "",       "blk.{layer}.ffn_gate_inp.scale"},
      {"layers.{layer}.moe.expert_scales",      "",       "blk.{layer}.ffn_down_exps.scale"},
      {"layers.{layer}.moe.experts.up",         "gate",   "blk.{layer}.ffn_gate_exps.weight"},
      {"layers.{layer}.moe.experts.up",         "up",     "blk.{layer}.ffn_up_exps.weight"},
      {"layers.{layer}.moe.experts.down",       "",       "blk.{layer}.ffn_down_exps.weight"},
      {"layers.{layer}.moe.output_norm",        "",       "blk.{layer}.post_ffw_norm_2.weight"}};
}
// clang-format on

}  // namespace

Family gemma4_family() {
  return {
      .model_type = "gemma4_text",
      .read_config = read_gemma4,
      .write_config = write_gemma4,
      .hugging_face = {hf_names({hf_attention(), hf_gemma4_block(), hf_gemma4_experts()},
                                /*is_dense=*/false,
                                "model.layers.{layer}.pre_feedforward_layernorm_2.weight")},
      .experts_module = "experts",
      .gguf = {.architecture = "gemma4",
               .names = gguf_names({gguf_attention(), gguf_gemma4_block(), gguf_gemma4_experts()},
                                   "blk.{layer}.pre_ffw_norm_2.weight"),
               .fixed = {{"model.qkv_bias", false}}},
      .is_dense = is_dense_gemma4};
}

Family gemma4_dense_family() {
  return {.model_type = "gemma4_text_dense",
          .read_config = read_gemma4_dense,
          .write_config = write_gemma4_dense,
          .hugging_face = {hf_names({hf_attention(), hf_gemma4_block(), hf_one_expert()},
                                    /*is_dense=*/true,
                                    "model.layers.{layer}.pre_feedforward_layernorm.weight")},
          .gguf = {
              .architecture = "gemma4",
              .names = {gguf_names({gguf_attention(), gguf_gemma4_block(), gguf_one_expert()}).rows,
                        /*is_dense=*/true},
              .fixed = {{"model.qkv_bias", false}}}};
}

}  // namespace conclave
