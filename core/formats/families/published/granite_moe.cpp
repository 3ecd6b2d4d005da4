// Granite-MoE and the dense Granite: Mixtral's and Llama's layers, with four multipliers.

#include "core/formats/families/common_names.h"
#include "core/formats/families/common_settings.h"
#include "core/formats/families/family.h"

namespace conclave {
namespace {

Config read_granite_moe(const ConfigFile& file) {
  Config config = read_common(file, {});
  read_attention_bias(file, false, config.model);
  read_multipliers(file, config.model);
  read_experts(file, "num_local_experts", "intermediate_size", config.moe);
  return config;
}

Json write_granite_moe(const Config& config) {
  const ModelConfig& model = config.model;
  return merged({write_common(config, "granitemoe", "GraniteMoeForCausalLM"),
                 write_experts(config.moe, "num_local_experts", "intermediate_size"),
                 write_multipliers(model),
                 {{"attention_bias", has_attention_bias(model)}}});
}

Config read_granite(const ConfigFile& file) {
  Config config = llama_family().read_config(file);
  read_multipliers(file, config.model);
  return config;
}

Json write_granite(const Config& config) {
  return merged({llama_family().write_config(config),
                 write_common(config, "granite", "GraniteForCausalLM"),
                 write_multipliers(config.model)});
}

// clang-format off
NameRows granite_experts() {
  return {
      {"layers.{layer}.moe.router",       "scores", "model.layers.{layer}.block_sparse_moe.router.layer.weight"},
      {"layers.{layer}.moe.experts.up",   "",       "model.layers.{layer}.block_sparse_moe.input_linear.weight"},
      {"layers.{layer}.moe.experts.down", "",       "model.layers.{layer}.block_sparse_moe.output_linear.weight"}};
}
// clang-format on

}  // namespace

Family granite_moe_family() {
  return {.model_type = "granitemoe",
          .read_config = read_granite_moe,
          .write_config = write_granite_moe,
          .hugging_face = {hf_names({hf_attention(), granite_experts()})},
          .experts_module = "block_sparse_moe.experts",
          .gguf = {
              .architecture = "granitemoe",
              .names = gguf_names({gguf_attention(Layout::paired_in_heads), gguf_feed_forward()})}};
}

Family granite_family() {
  Family family = llama_family();
  family.model_type = family.gguf.architecture = "granite";
  family.read_config = read_granite;
  family.write_config = write_granite;
  return family;
}

}  // namespace conclave
