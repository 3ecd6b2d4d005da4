// Qwen3.5, with and without experts, and Qwen3-Next: Gated DeltaNet between layers of gated
// attention. They differ in how they store the recurrent layers' projections.

#include "core/formats/families/common_names.h"
#include "core/formats/families/common_settings.h"
#include "core/formats/families/family.h"

namespace conclave {
namespace {

Config read_qwen_hybrid(const ConfigFile& file, int64_t usual_kv_heads) {
  Config config =
      read_common(file, {.head_dim = 256, .kv_heads = usual_kv_heads, .rotary_share = 0.25});
  file.require("attn_output_gate", true);
  ModelConfig& model = config.model;
  model.qk_norm = model.attention_gate = model.zero_centered_norms = true;
  read_attention_bias(file, false, model);
  RecurrentConfig& recurrent = model.recurrent;
  recurrent = {.heads = file.whole("linear_num_value_heads", 1, 1 << 10, 32),
               .key_heads = file.whole("linear_num_key_heads", 1, 1 << 10, 16),
               .key_dim = file.whole("linear_key_head_dim", 1, 1 << 12, 128),
               .value_dim = file.whole("linear_value_head_dim", 1, 1 << 12, 128),
               .taps = file.whole("linear_conv_kernel_dim", 2, 1 << 6, 4)};
  if (!file.get("layer_types").is_null()) {
    recurrent.delta_layers = read_recurrent_layers(file, "layer_types", model.num_layers);
    return config;
  }
  const int64_t interval = file.whole("full_attention_interval", 1, 1 << 10, 4);
  for (int64_t layer = 0; layer < model.num_layers; ++layer) {
    if ((layer + 1) % interval != 0) recurrent.delta_layers.push_back(layer);
  }
  return config;
}

Json write_qwen_hybrid(const Config& config, const char* model_type, const char* class_name) {
  const ModelConfig& model = config.model;
  const RecurrentShape shape = RecurrentSpec::shape_of(model, Recurrence::delta);
  return with_rotary_share(
      merged({write_common(config, model_type, class_name),
              write_recurrent_layers(model.recurrent.delta_layers, model.num_layers,
                                     "linear_attention", "full_attention"),
              {{"attention_bias", has_attention_bias(model)},
               {"linear_num_value_heads", shape.heads},
               {"linear_num_key_heads", shape.key_heads},
               {"linear_key_head_dim", shape.key_dim},
               {"linear_value_head_dim", shape.value_dim},
               {"linear_conv_kernel_dim", shape.taps}}}),
      model);
}

Config read_qwen3_5(const ConfigFile& file) {
  Config config = read_qwen_hybrid(file, 4);
  config.moe.expert_dim = file.whole("intermediate_size", 1, 1 << 18);
  return config;
}

Json write_qwen3_5(const Config& config) {
  return merged({write_qwen_hybrid(config, "qwen3_5_text", "Qwen3_5ForCausalLM"),
                 {{"intermediate_size", config.moe.expert_dim}}});
}

Config read_qwen3_5_moe(const ConfigFile& file) {
  Config config = read_qwen_hybrid(file, 2);
  MoeConfig& moe = config.moe;
  read_experts(file, "num_experts", "moe_intermediate_size", moe);
  moe.shared_experts = 1;
  moe.shared_dim = file.whole("shared_expert_intermediate_size", 1, 1 << 18, 512);
  moe.shared_gate = true;
  return config;
}

Json write_qwen3_5_moe(const Config& config) {
  const int64_t shared = std::clamp<int64_t>(config.moe.shared_width(), 1, 1 << 18);
  return merged({write_qwen_hybrid(config, "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"),
                 write_experts(config.moe, "num_experts", "moe_intermediate_size"),
                 {{"shared_expert_intermediate_size", shared}}});
}

Config read_qwen3_next(const ConfigFile& file) {
  Config config = read_qwen3_5_moe(file);
  read_qwen_dense_layers(file, config.model);
  config.moe.normalize_top_k = file.flag("norm_topk_prob", true);
  return config;
}

Json write_qwen3_next(const Config& config) {
  return merged({write_qwen3_5_moe(config),
                 write_qwen_hybrid(config, "qwen3_next", "Qwen3NextForCausalLM"),
                 write_qwen_dense_layers(config),
                 {{"norm_topk_prob", config.moe.normalize_top_k}}});
}

// clang-format off
NameRows hf_delta_net() {
  return {
      {"layers.{layer}.recurrent.conv",       "", "model.layers.{layer}.linear_attn.conv1d.weight", Layout::convolution},
      {"layers.{layer}.recurrent.decay_bias", "", "model.layers.{layer}.linear_attn.dt_bias"},
      {"layers.{layer}.recurrent.log_rate",   "", "model.layers.{layer}.linear_attn.A_log"},
      {"layers.{layer}.recurrent.norm",       "", "model.layers.{layer}.linear_attn.norm.weight"},
      {"layers.{layer}.recurrent.output",     "", "model.layers.{layer}.linear_attn.out_proj.weight"}};
}

NameRows hf_inputs_apart() {
  return {
      {"layers.{layer}.recurrent.input", "qkv",      "model.layers.{layer}.linear_attn.in_proj_qkv.weight"},
      {"layers.{layer}.recurrent.input", "gate",     "model.layers.{layer}.linear_attn.in_proj_z.weight"},
      {"layers.{layer}.recurrent.input", "strength", "model.layers.{layer}.linear_attn.in_proj_b.weight"},
      {"layers.{layer}.recurrent.input", "decay",    "model.layers.{layer}.linear_attn.in_proj_a.weight"}};
}

NameRows hf_inputs_by_key_head() {
  return {
      {"layers.{layer}.recurrent.input", "qkv+gate",       "model.layers.{layer}.linear_attn.in_proj_qkvz.weight", Layout::by_key_head},
      {"layers.{layer}.recurrent.input", "strength+decay", "model.layers.{layer}.linear_attn.in_proj_ba.weight", Layout::by_key_head}};
}

NameRows gguf_qwen3_5_delta_net() {
  return {
      {"layers.{layer}.recurrent.input",      "qkv",      "blk.{layer}.attn_qkv.weight", Layout::tiled_rows},
      {"layers.{layer}.recurrent.input",      "gate",     "blk.{layer}.attn_gate.weight", Layout::tiled_rows},
      {"layers.{layer}.recurrent.input",      "strength", "blk.{layer}.ssm_beta.weight", Layout::tiled_rows},
      {"layers.{layer}.recurrent.input",      "decay",    "blk.{layer}.ssm_alpha.weight", Layout::tiled_rows},
      {"layers.{layer}.recurrent.conv",       "",         "blk.{layer}.ssm_conv1d.weight", Layout::tiled_rows},
      {"layers.{layer}.recurrent.decay_bias", "",         "blk.{layer}.ssm_dt.bias", Layout::tiled_rows},
      {"layers.{layer}.recurrent.log_rate",   "",         "blk.{layer}.ssm_a", Layout::tiled_rows, Coding::negative_exp},
      {"layers.{layer}.recurrent.norm",       "",         "blk.{layer}.ssm_norm.weight"},
      {"layers.{layer}.recurrent.output",     "",         "blk.{layer}.ssm_out.weight", Layout::tiled_columns}};
}

NameRows gguf_qwen3_next_delta_net() {
  return {
      {"layers.{layer}.recurrent.input",      "qkv",            "blk.{layer}.attn_qkv.weight"},
      {"layers.{layer}.recurrent.input",      "gate",           "blk.{layer}.attn_gate.weight"},
      {"layers.{layer}.recurrent.input",      "strength+decay", "blk.{layer}.ssm_ba.weight", Layout::by_key_head},
      {"layers.{layer}.recurrent.conv",       "",               "blk.{layer}.ssm_conv1d.weight"},
      {"layers.{layer}.recurrent.decay_bias", "",               "blk.{layer}.ssm_dt.bias"},
      {"layers.{layer}.recurrent.log_rate",   "",               "blk.{layer}.ssm_a", Layout::plain, Coding::negative_exp},
      {"layers.{layer}.recurrent.norm",       "",               "blk.{layer}.ssm_norm.weight"},
      {"layers.{layer}.recurrent.output",     "",               "blk.{layer}.ssm_out.weight"}};
}
// clang-format on

GgufForm qwen_hybrid_gguf(std::string_view architecture, const NameRows& delta_net, bool is_dense) {
  TensorNames names =
      gguf_names({gguf_attention(), delta_net, is_dense ? gguf_one_expert() : gguf_feed_forward()},
                 "blk.{layer}.post_attention_norm.weight");
  names.is_dense = is_dense;
  names.adds_one_to_norms = true;
  return {architecture,
          names,
          {{"model.qkv_bias", false},
           {"model.dense_layers", Json::array()},
           {"moe.normalize_top_k", true}}};
}

}  // namespace

Family qwen3_5_moe_family() {
  std::vector<TensorNames> forms = hf_moe_forms(joined(
      {hf_attention(), hf_inputs_apart(), hf_delta_net(), hf_router(), hf_gated_shared_expert()}));
  std::ranges::reverse(forms);  // it is published with its experts fused
  return {.model_type = "qwen3_5_moe_text",
          .read_config = read_qwen3_5_moe,
          .write_config = write_qwen3_5_moe,
          .hugging_face = forms,
          .gguf = qwen_hybrid_gguf("qwen35moe", gguf_qwen3_5_delta_net(), /*is_dense=*/false)};
}

Family qwen3_5_family() {
  return {.model_type = "qwen3_5_text",
          .read_config = read_qwen3_5,
          .write_config = write_qwen3_5,
          .hugging_face = {hf_names(
              {hf_attention(), hf_inputs_apart(), hf_delta_net(), hf_one_expert()},
              /*is_dense=*/true)},
          .gguf = qwen_hybrid_gguf("qwen35", gguf_qwen3_5_delta_net(), /*is_dense=*/true)};
}

Family qwen3_next_family() {
  return {.model_type = "qwen3_next",
          .read_config = read_qwen3_next,
          .write_config = write_qwen3_next,
          .hugging_face =
              hf_moe_forms(joined({hf_attention(), hf_inputs_by_key_head(), hf_delta_net(),
                                   hf_dense_layer(), hf_router(), hf_gated_shared_expert()})),
          .gguf = qwen_hybrid_gguf("qwen3next", gguf_qwen3_next_delta_net(), /*is_dense=*/false)};
}

}  // namespace conclave
