// Mixtral: Llama with a softmax router, whose gates are normalised.

#include "core/formats/families/common_names.h"
#include "core/formats/families/common_settings.h"
#include "core/formats/families/family.h"

namespace conclave {
namespace {

Config read_mixtral(const ConfigFile& file) {
  Config config = read_common(file, {.rope_theta = 1e6, .norm_eps = 1e-5, .kv_heads = 8});
  config.model.sliding_window = file.whole("sliding_window", 0, 1 << 30, 0);
  read_experts(file, "num_local_experts", "intermediate_size", config.moe);
  return config;
}

Json write_mixtral(const Config& config) {
  Json fields = merged({write_common(config, "mixtral", "MixtralForCausalLM"),
                        write_experts(config.moe, "num_local_experts", "intermediate_size")});
  fields["sliding_window"] = write_qwen_window(config.model)["sliding_window"];
  return fields;
}

// clang-format off
NameRows mixtral_experts() {
  return {
      {"layers.{layer}.moe.router",       "scores", "model.layers.{layer}.block_sparse_moe.gate.weight"},
      {"layers.{layer}.moe.experts.up",   "gate",   "model.layers.{layer}.block_sparse_moe.experts.{expert}.w1.weight"},
      {"layers.{layer}.moe.experts.up",   "up",     "model.layers.{layer}.block_sparse_moe.experts.{expert}.w3.weight"},
      {"layers.{layer}.moe.experts.down", "",       "model.layers.{layer}.block_sparse_moe.experts.{expert}.w2.weight"}};
}
// clang-format on

}  // namespace

Family mixtral_family() {
  return {
      .model_type = "mixtral",
      .read_config = read_mixtral,
      .write_config = write_mixtral,
      .hugging_face = {hf_names({hf_attention(), mixtral_experts()}),
                       hf_names({hf_attention(), hf_router(), hf_fused_experts()})},
      .gguf = {.architecture = "llama",
               .names = gguf_names({gguf_attention(Layout::paired_in_heads), gguf_feed_forward()}),
               .fixed = {{"model.sliding_window", 0}}}};
}

}  // namespace conclave
