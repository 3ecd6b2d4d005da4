// Qwen2-MoE, and Qwen1.5-MoE, whose one shared expert has a gate.

#include "core/formats/families/common_names.h"
#include "core/formats/families/common_settings.h"
#include "core/formats/families/family.h"

namespace conclave {
namespace {

Config read_qwen2_moe(const ConfigFile& file) {
  Config config = read_common(file, {.kv_heads = 16});
  config.model.qkv_bias = file.flag("qkv_bias", true);
  const int64_t end = file.whole("max_window_layers", 0, 1 << 30, 28);
  read_windows(
      file, read_qwen_window(file), [&](int64_t layer) { return layer % 2 == 0 && layer < end; },
      config.model);
  read_qwen_dense_layers(file, config.model);
  MoeConfig& moe = config.moe;
  read_experts(file, "num_experts", "moe_intermediate_size", moe);
  moe.normalize_top_k = file.flag("norm_topk_prob", false);
  moe.shared_experts = 1;
  moe.shared_dim = file.whole("shared_expert_intermediate_size", 1, 1 << 18);
  moe.shared_gate = true;
  return config;
}

Json write_qwen2_moe(const Config& config) {
  const MoeConfig& moe = config.moe;
  return merged(
      {write_common(config, "qwen2_moe", "Qwen2MoeForCausalLM"),
       write_qwen_window(config.model),
       write_layer_types(config.model),
       write_qwen_dense_layers(config),
       write_experts(moe, "num_experts", "moe_intermediate_size"),
       {{"qkv_bias", config.model.qkv_bias},
        {"norm_topk_prob", moe.normalize_top_k},
        {"shared_expert_intermediate_size", std::clamp<int64_t>(moe.shared_width(), 1, 1 << 18)}}});
}

}  // namespace

Family qwen2_moe_family() {
  return {.model_type = "qwen2_moe",
          .read_config = read_qwen2_moe,
          .write_config = write_qwen2_moe,
          .hugging_face = hf_moe_forms(
              joined({hf_attention(), hf_dense_layer(), hf_router(), hf_gated_shared_expert()})),
          .gguf = {.architecture = "qwen2moe",
                   .names = gguf_names({gguf_attention(), gguf_feed_forward()}),
                   .fixed = {{"model.sliding_window", 0}, {"model.dense_layers", Json::array()}},
                   .needs_head = true}};
}

}  // namespace conclave
