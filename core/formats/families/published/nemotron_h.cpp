// Nemotron-H and Nemotron 3. Each block has only one of Mamba-2, attention without positions,
// experts and an MLP. A model without experts runs its MLPs as one expert each.

#include "core/formats/families/common_names.h"
#include "core/formats/families/common_settings.h"
#include "core/formats/families/family.h"

namespace conclave {
namespace {

// A letter for each layer: M, *, E or -.
std::string read_pattern(const ConfigFile& file) {
  const char* key = file.get("layers_block_type").is_null() ? "layer_types" : "layers_block_type";
  std::string pattern;
  for (const nlohmann::json& type : file.get(key)) {
    pattern += type == "mamba" || type == "linear_attention"     ? 'M'
               : type == "attention" || type == "full_attention" ? '*'
               : type == "moe"                                   ? 'E'
               : type == "mlp"                                   ? '-'
                                                                 : '?';
  }
  if (pattern.empty()) pattern = file.get(key = "hybrid_override_pattern", "");
  if (pattern.empty() || pattern.find_first_not_of("M*E-") != std::string::npos)
    file.unsupported(key, file.get(key));
  return pattern;
}

bool is_dense_nemotron_h(const ConfigFile& file) {
  return read_pattern(file).find('E') == std::string::npos;
}

Config read_nemotron_h_dense(const ConfigFile& file) {
  file.require("mlp_hidden_act", "relu2");
  file.require("mamba_hidden_act", "silu");
  file.require("mlp_bias", false);
  file.require("attention_bias", false);
  file.require("sliding_window", nullptr);
  expect_unbounded_steps(file);
  const std::string pattern = read_pattern(file);
  Config config =
      read_common(file.with("num_hidden_layers", pattern.size()).without("partial_rotary_factor"),
                  {.head_dim = 128, .kv_heads = 8});
  ModelConfig& model = config.model;
  model.positions = Positions::none;
  model.rope = {};
  model.norm_eps = file.real("layer_norm_epsilon", 1e-5);
  model.recurrent = {
      .heads = file.whole("mamba_num_heads", 1, 1 << 10, 128),
      .key_heads = file.whole("mamba_n_groups", 1, 1 << 10, file.whole("n_groups", 1, 1 << 10, 8)),
      .key_dim = file.whole("ssm_state_size", 1, 1 << 12, 128),
      .value_dim = file.whole("mamba_head_dim", 1, 1 << 12, 64),
      .taps = file.whole("mamba_d_conv", 2, 1 << 6, file.whole("conv_kernel", 2, 1 << 6, 4)),
      .conv_bias = file.flag("mamba_conv_bias", file.flag("use_conv_bias", true)),
      .bias = file.flag("use_bias", false)};
  for (int64_t layer = 0; layer < model.num_layers; ++layer) {
    const bool mixes = pattern[layer] == 'M' || pattern[layer] == '*';
    (mixes ? model.mixer_only_layers : model.feed_forward_only_layers).push_back(layer);
    if (pattern[layer] == 'M') model.recurrent.mamba_layers.push_back(layer);
  }
  config.moe.activation = Activation::relu_squared;
  config.moe.expert_dim = file.whole("intermediate_size", 1, 1 << 18, 21504);
  return config;
}

// `routed` is the letter for a layer of our experts.
Json write_nemotron_h_layers(const Config& config, char routed) {
  const ModelConfig& model = config.model;
  const RecurrentShape shape = RecurrentSpec::shape_of(model, Recurrence::mamba);
  std::string pattern(model.num_layers, '*');
  for (const int64_t layer : model.recurrent.mamba_layers) pattern[layer] = 'M';
  for (const int64_t layer : model.feed_forward_only_layers)
    pattern[layer] = std::ranges::binary_search(model.dense_layers, layer) ? '-' : routed;
  Json fields = merged({write_common(config, "nemotron_h", "NemotronHForCausalLM"),
                        {{"hybrid_override_pattern", pattern},
                         {"layer_norm_epsilon", model.norm_eps},
                         {"mlp_hidden_act", "relu2"},
                         {"mamba_num_heads", shape.heads},
                         {"n_groups", shape.key_heads},
                         {"ssm_state_size", shape.key_dim},
                         {"mamba_head_dim", shape.value_dim},
                         {"conv_kernel", shape.taps},
                         {"use_conv_bias", model.recurrent.conv_bias},
                         {"use_bias", model.recurrent.bias},
                         {"intermediate_size", config.moe.expert_dim},
                         {"num_nextn_predict_layers", 0}}});
  for (const char* key :
       {"hidden_act", "rms_norm_eps", "rope_theta", "rope_scaling", "rope_parameters"})
    fields.erase(key);
  return fields;
}

Config read_nemotron_h(const ConfigFile& file) {
  file.require("n_shared_experts", 1);
  Config config = read_nemotron_h_dense(file);
  ModelConfig& model = config.model;
  const std::string pattern = read_pattern(file);
  for (int64_t layer = 0; layer < model.num_layers; ++layer) {
    if (pattern[layer] == '-') model.dense_layers.push_back(layer);
  }
  if (!model.dense_layers.empty()) model.dense_dim = config.moe.expert_dim;
  read_deepseek_moe(file.without("first_k_dense_replace"),
                    {{"n_group", 1},
                     {"topk_group", 1},
                     {"routed_scaling_factor", 1},
                     {"first_k_dense_replace", 0}},
                    config);
  config.moe.shared_dim = file.whole("moe_shared_expert_intermediate_size", 1, 1 << 18, 7688);
  config.moe.latent_dim = file.whole("moe_latent_size", 0, 1 << 16, 0);
  return config;
}

Json write_nemotron_h(const Config& config) {
  const MoeConfig& moe = config.moe;
  Json fields = merged({write_nemotron_h_layers(config, 'E'),
                        write_deepseek_moe(config),
                        {{"n_shared_experts", 1},
                         {"moe_shared_expert_intermediate_size",
                          std::clamp<int64_t>(moe.shared_width(), 1, 1 << 18)},
                         {"moe_latent_size", moe.latent_dim > 0 ? Json(moe.latent_dim) : Json()}}});
  fields.erase("first_k_dense_replace");
  return fields;
}

// clang-format off
NameRows hf_nemotron_mamba() {
  return {
      {"layers.{layer}.recurrent.input",       "", "model.layers.{layer}.mixer.in_proj.weight"},
      {"layers.{layer}.recurrent.input_bias",  "", "model.layers.{layer}.mixer.in_proj.bias"},
      {"layers.{layer}.recurrent.conv",        "", "model.layers.{layer}.mixer.conv1d.weight", Layout::convolution},
      {"layers.{layer}.recurrent.conv_bias",   "", "model.layers.{layer}.mixer.conv1d.bias"},
      {"layers.{layer}.recurrent.decay_bias",  "", "model.layers.{layer}.mixer.dt_bias"},
      {"layers.{layer}.recurrent.log_rate",    "", "model.layers.{layer}.mixer.A_log"},
      {"layers.{layer}.recurrent.skip",        "", "model.layers.{layer}.mixer.D"},
      {"layers.{layer}.recurrent.norm",        "", "model.layers.{layer}.mixer.norm.weight"},
      {"layers.{layer}.recurrent.output",      "", "model.layers.{layer}.mixer.out_proj.weight"},
      {"layers.{layer}.recurrent.output_bias", "", "model.layers.{layer}.mixer.out_proj.bias"}};
}

NameRows hf_nemotron_block() {
  return {
      {"layers.{layer}.attention_norm",     "",      "model.layers.{layer}.norm.weight"},
      {"layers.{layer}.moe_norm",           "",      "model.layers.{layer}.norm.weight"},
      {"layers.{layer}.attention.qkv",      "query", "model.layers.{layer}.mixer.q_proj.weight"},
      {"layers.{layer}.attention.qkv",      "key",   "model.layers.{layer}.mixer.k_proj.weight"},
      {"layers.{layer}.attention.qkv",      "value", "model.layers.{layer}.mixer.v_proj.weight"},
      {"layers.{layer}.attention.output",   "",      "model.layers.{layer}.mixer.o_proj.weight"},
      {"layers.{layer}.mlp.up",             "",      "model.layers.{layer}.mixer.up_proj.weight"},
      {"layers.{layer}.mlp.down",           "",      "model.layers.{layer}.mixer.down_proj.weight"},
      {"layers.{layer}.moe.selection_bias", "",      "model.layers.{layer}.mixer.gate.e_score_correction_bias"},
      {"layers.{layer}.moe.shared.up",      "",      "model.layers.{layer}.mixer.shared_experts.up_proj.weight"},
      {"layers.{layer}.moe.shared.down",    "",      "model.layers.{layer}.mixer.shared_experts.down_proj.weight"},
      {"layers.{layer}.moe.latent_down",    "",      "model.layers.{layer}.mixer.fc1_latent_proj.weight"},
      {"layers.{layer}.moe.latent_up",      "",      "model.layers.{layer}.mixer.fc2_latent_proj.weight"}};
}
// clang-format on

TensorNames hf_nemotron_names(std::string_view up, std::string_view down, bool is_dense = false) {
  NameRows experts{{"layers.{layer}.moe.experts.up", "", up},
                   {"layers.{layer}.moe.experts.down", "", down}};
  if (!is_dense)
    experts.push_back(
        {"layers.{layer}.moe.router", "scores", "model.layers.{layer}.mixer.gate.weight"});
  const NameRows before{{"token_embedding", "", "model.embeddings.weight"}};
  const NameRows after{{"final_norm", "", "model.norm_f.weight"}, {"head", "", "lm_head.weight"}};
  return {.rows = joined({before, hf_nemotron_block(), hf_nemotron_mamba(), experts, after}),
          .is_dense = is_dense,
          .prefixes = {"backbone."}};
}

GgufForm nemotron_gguf(std::string_view architecture, const NameRows& feed_forward, bool is_dense) {
  const TensorNames names =
      gguf_names({gguf_attention(), gguf_mamba(), feed_forward}, "blk.{layer}.attn_norm.weight");
  return {architecture, {names.rows, is_dense}, {{"model.recurrent_bias", false}}};
}

}  // namespace

Family nemotron_h_family() {
  const NameRows latent{
      {"layers.{layer}.moe.latent_down", "", "blk.{layer}.ffn_latent_down.weight"},
      {"layers.{layer}.moe.latent_up", "", "blk.{layer}.ffn_latent_up.weight"}};
  Family family{
      .model_type = "nemotron_h",
      .read_config = read_nemotron_h,
      .write_config = write_nemotron_h,
      .hugging_face = {hf_nemotron_names(
                           "model.layers.{layer}.mixer.experts.{expert}.up_proj.weight",
                           "model.layers.{layer}.mixer.experts.{expert}.down_proj.weight"),
                       hf_nemotron_names("model.layers.{layer}.mixer.experts.up_proj",
                                         "model.layers.{layer}.mixer.experts.down_proj")},
      .experts_module = "mixer.experts",
      .gguf = nemotron_gguf("nemotron_h_moe", joined({gguf_feed_forward(), latent}),
                            /*is_dense=*/false),
      .is_dense = is_dense_nemotron_h};
  family.gguf.fixed.emplace_back("model.dense_layers", Json::array());
  return family;
}

Family nemotron_h_dense_family() {
  return {.model_type = "nemotron_h_dense",
          .read_config = read_nemotron_h_dense,
          .write_config = [](const Config& config) { return write_nemotron_h_layers(config, '-'); },
          .hugging_face = {hf_nemotron_names("model.layers.{layer}.mixer.up_proj.weight",
                                             "model.layers.{layer}.mixer.down_proj.weight",
                                             /*is_dense=*/true)},
          .gguf = nemotron_gguf("nemotron_h", gguf_one_expert(), /*is_dense=*/true)};
}

}  // namespace conclave
