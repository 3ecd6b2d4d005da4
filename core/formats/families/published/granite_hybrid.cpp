// Granite 4: Granite-MoE with Mamba-2 layers and a shared expert, or with only the shared expert.

#include "core/formats/families/common_names.h"
#include "core/formats/families/common_settings.h"
#include "core/formats/families/family.h"

namespace conclave {
namespace {

bool is_dense_granite_hybrid(const ConfigFile& file) { return file.get("num_local_experts") == 0; }

Config read_granite_hybrid_dense(const ConfigFile& file) {
  expect_unbounded_steps(file);
  file.require("normalization_function", "rmsnorm");
  Config config = read_common(file, {});
  ModelConfig& model = config.model;
  read_attention_bias(file, false, model);
  read_multipliers(file, model);
  if (file.get("position_embedding_type") != "rope") {
    model.positions = Positions::none;
    model.rope = {};
  }
  const char* key = file.get("layer_types").is_null() ? "layers_block_type" : "layer_types";
  const nlohmann::json all_mamba = std::vector<std::string>(model.num_layers, "mamba");
  const int64_t heads = file.whole("mamba_n_heads", 1, 1 << 10, 128);
  const int64_t even = file.whole("mamba_expand", 1, 1 << 20, 2) * model.emb_dim / heads;
  model.recurrent = {.mamba_layers = read_recurrent_layers(file.with(key, file.get(key, all_mamba)),
                                                           key, model.num_layers),
                     .heads = heads,
                     .key_heads = file.whole("mamba_n_groups", 1, 1 << 10, 1),
                     .key_dim = file.whole("mamba_d_state", 1, 1 << 12, 256),
                     .value_dim = file.get("mamba_d_head", "auto") == "auto"
                                      ? even
                                      : file.whole("mamba_d_head", 1, 1 << 16),
                     .taps = file.whole("mamba_d_conv", 2, 1 << 6, 4),
                     .conv_bias = file.flag("mamba_conv_bias", true),
                     .bias = file.flag("mamba_proj_bias", false)};
  config.moe.expert_dim = file.whole("shared_intermediate_size", 1, 1 << 18, 1024);
  return config;
}

// The class checks Mamba's sizes even if no layer has them.
Json write_granite_hybrid_dense(const Config& config) {
  const ModelConfig& model = config.model;
  const RecurrentConfig& recurrent = model.recurrent;
  const RecurrentShape shape = recurrent.mamba_layers.empty()
                                   ? RecurrentShape{Recurrence::mamba, 2, 1, 1, model.emb_dim, 4}
                                   : RecurrentSpec::shape_of(model, Recurrence::mamba);
  return merged(
      {write_common(config, "granitemoehybrid", "GraniteMoeHybridForCausalLM"),
       write_multipliers(model),
       write_recurrent_layers(recurrent.mamba_layers, model.num_layers, "mamba", "attention"),
       {{"attention_bias", has_attention_bias(model)},
        {"position_embedding_type", model.positions == Positions::rope ? "rope" : "nope"},
        {"mamba_n_heads", shape.heads},
        {"mamba_n_groups", shape.key_heads},
        {"mamba_d_state", shape.key_dim},
        {"mamba_d_head", shape.value_dim},
        {"mamba_expand", std::max<int64_t>(1, shape.value_width() / model.emb_dim)},
        {"mamba_d_conv", shape.taps},
        {"mamba_conv_bias", recurrent.conv_bias},
        {"mamba_proj_bias", recurrent.bias},
        {"num_local_experts", 0},
        {"num_experts_per_tok", 0},
        {"intermediate_size", config.moe.expert_dim},
        {"shared_intermediate_size", config.moe.expert_dim}}});
}

Config read_granite_hybrid(const ConfigFile& file) {
  Config config = read_granite_hybrid_dense(file);
  MoeConfig& moe = config.moe;
  moe.shared_experts = 1;
  moe.shared_dim = moe.expert_dim;
  read_experts(file, "num_local_experts", "intermediate_size", moe);
  return config;
}

Json write_granite_hybrid(const Config& config) {
  const MoeConfig& moe = config.moe;
  return merged(
      {write_granite_hybrid_dense(config),
       write_experts(moe, "num_local_experts", "intermediate_size"),
       {{"shared_intermediate_size", std::clamp<int64_t>(moe.shared_width(), 1, 1 << 18)}}});
}

// clang-format off
NameRows hf_granite_mamba() {
  return {
      {"layers.{layer}.recurrent.input",       "", "model.layers.{layer}.mamba.in_proj.weight"},
      {"layers.{layer}.recurrent.input_bias",  "", "model.layers.{layer}.mamba.in_proj.bias"},
      {"layers.{layer}.recurrent.conv",        "", "model.layers.{layer}.mamba.conv1d.weight", Layout::convolution},
      {"layers.{layer}.recurrent.conv_bias",   "", "model.layers.{layer}.mamba.conv1d.bias"},
      {"layers.{layer}.recurrent.decay_bias",  "", "model.layers.{layer}.mamba.dt_bias"},
      {"layers.{layer}.recurrent.log_rate",    "", "model.layers.{layer}.mamba.A_log"},
      {"layers.{layer}.recurrent.skip",        "", "model.layers.{layer}.mamba.D"},
      {"layers.{layer}.recurrent.norm",        "", "model.layers.{layer}.mamba.norm.weight"},
      {"layers.{layer}.recurrent.output",      "", "model.layers.{layer}.mamba.out_proj.weight"},
      {"layers.{layer}.recurrent.output_bias", "", "model.layers.{layer}.mamba.out_proj.bias"}};
}

NameRows hf_granite_shared_expert() {
  return {
      {"layers.{layer}.moe.shared.up",   "", "model.layers.{layer}.shared_mlp.input_linear.weight"},
      {"layers.{layer}.moe.shared.down", "", "model.layers.{layer}.shared_mlp.output_linear.weight"}};
}

NameRows hf_granite_one_expert() {
  return {
      {"layers.{layer}.moe.experts.up",   "", "model.layers.{layer}.shared_mlp.input_linear.weight"},
      {"layers.{layer}.moe.experts.down", "", "model.layers.{layer}.shared_mlp.output_linear.weight"}};
}
// clang-format on

GgufForm granite_hybrid_gguf(const NameRows& feed_forward, bool is_dense) {
  const TensorNames names =
      gguf_names({gguf_attention(Layout::paired_in_heads), gguf_mamba(), feed_forward});
  return {"granitehybrid", {names.rows, is_dense}, {{"model.recurrent_bias", false}}};
}

}  // namespace

Family granite_hybrid_family() {
  Family family = granite_moe_family();
  NameRows& rows = family.hugging_face[0].rows;
  rows = joined({rows, hf_granite_mamba(), hf_granite_shared_expert()});
  family.model_type = "granitemoehybrid";
  family.read_config = read_granite_hybrid;
  family.write_config = write_granite_hybrid;
  family.gguf = granite_hybrid_gguf(gguf_feed_forward(), /*is_dense=*/false);
  family.is_dense = is_dense_granite_hybrid;
  return family;
}

Family granite_hybrid_dense_family() {
  return {.model_type = "granitemoehybrid_dense",
          .read_config = read_granite_hybrid_dense,
          .write_config = write_granite_hybrid_dense,
          .hugging_face = {hf_names({hf_attention(), hf_granite_mamba(), hf_granite_one_expert()},
                                    /*is_dense=*/true)},
          .gguf = granite_hybrid_gguf(gguf_one_expert(), /*is_dense=*/true)};
}

}  // namespace conclave
