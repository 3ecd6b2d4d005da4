// Qwen3-MoE, and the dense Qwen3, which is run as a model of one expert.

#include "core/formats/families/common_names.h"
#include "core/formats/families/common_settings.h"
#include "core/formats/families/family.h"

namespace conclave {
namespace {

Config read_moe(const ConfigFile& file) {
  Config config = read_common(file, {});
  config.model.qk_norm = true;
  read_attention_bias(file, false, config.model);
  config.model.sliding_window = read_qwen_window(file);  // the class has no layer_types
  read_qwen_dense_layers(file, config.model);
  read_experts(file, "num_experts", "moe_intermediate_size", config.moe);
  config.moe.normalize_top_k = file.flag("norm_topk_prob", false);
  return config;
}

Json write_moe(const Config& config) {
  return merged({write_common(config, "qwen3_moe", "Qwen3MoeForCausalLM"),
                 write_qwen_window(config.model),
                 write_qwen_dense_layers(config),
                 write_experts(config.moe, "num_experts", "moe_intermediate_size"),
                 {{"num_local_experts", config.moe.num_experts},
                  {"attention_bias", has_attention_bias(config.model)},
                  {"norm_topk_prob", config.moe.normalize_top_k}}});
}

Config read_dense(const ConfigFile& file) {
  Config config = read_common(file, {.head_dim = 128});
  config.model.qk_norm = true;
  read_attention_bias(file, false, config.model);
  const int64_t first = file.whole("max_window_layers", 0, 1 << 30, 28);
  read_windows(
      file, read_qwen_window(file), [&](int64_t layer) { return layer >= first; }, config.model);
  config.moe.expert_dim = file.whole("intermediate_size", 1, 1 << 18);
  return config;
}

Json write_dense(const Config& config) {
  return merged({write_common(config, "qwen3", "Qwen3ForCausalLM"),
                 write_qwen_window(config.model),
                 write_layer_types(config.model),
                 {{"attention_bias", has_attention_bias(config.model)},
                  {"intermediate_size", config.moe.expert_dim}}});
}

}  // namespace

Family qwen3_moe_family() {
  return {.model_type = "qwen3_moe",
          .read_config = read_moe,
          .write_config = write_moe,
          .hugging_face = hf_moe_forms(joined({hf_attention(), hf_dense_layer(), hf_router()})),
          .gguf = {.architecture = "qwen3moe",
                   .names = gguf_names({gguf_attention(), gguf_feed_forward()}),
                   .fixed = {{"model.qkv_bias", false},
                             {"model.sliding_window", 0},
                             {"model.dense_layers", Json::array()},
                             {"moe.normalize_top_k", true}}}};
}

Family qwen3_family() {
  return {
      .model_type = "qwen3",
      .read_config = read_dense,
      .write_config = write_dense,
      .hugging_face = {hf_names({hf_attention(), hf_one_expert()}, /*is_dense=*/true)},
      .gguf = {.architecture = "qwen3",
               .names = {gguf_names({gguf_attention(), gguf_one_expert()}).rows, /*is_dense=*/true},
               .fixed = {{"model.qkv_bias", false}, {"model.sliding_window", 0}}}};
}

}  // namespace conclave
