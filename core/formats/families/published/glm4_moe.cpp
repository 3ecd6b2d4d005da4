// GLM-4.5: DeepSeek-V3's MoE layers, with grouped-query attention and partial RoPE.

#include "core/formats/families/common_names.h"
#include "core/formats/families/common_settings.h"
#include "core/formats/families/family.h"

namespace conclave {
namespace {

Config read_glm4_moe(const ConfigFile& file) {
  Config config = read_common(file, {.norm_eps = 1e-5, .kv_heads = 8, .rotary_share = 0.5});
  config.model.qkv_bias = file.flag("attention_bias", false);
  config.model.qk_norm = file.flag("use_qk_norm", false);
  read_deepseek_moe(file,
                    {{"n_group", 1},
                     {"topk_group", 1},
                     {"routed_scaling_factor", 1},
                     {"first_k_dense_replace", 1}},
                    config);
  return config;
}

Json write_glm4_moe(const Config& config) {
  const ModelConfig& model = config.model;
  return with_rotary_share(
      merged({write_common(config, "glm4_moe", "Glm4MoeForCausalLM"),
              write_deepseek_moe(config),
              {{"attention_bias", model.qkv_bias}, {"use_qk_norm", model.qk_norm}}}),
      model);
}

}  // namespace

Family glm4_moe_family() {
  const NameRows bias{{"layers.{layer}.moe.selection_bias", "",
                       "model.layers.{layer}.mlp.gate.e_score_correction_bias"}};
  return {.model_type = "glm4_moe",
          .read_config = read_glm4_moe,
          .write_config = write_glm4_moe,
          .hugging_face = hf_moe_forms(
              joined({hf_attention(), hf_dense_layer(), hf_router(), bias, hf_shared_experts()})),
          .gguf = {.architecture = "glm4moe",
                   .names = gguf_names({gguf_attention(), gguf_feed_forward()},
                                       "blk.{layer}.post_attention_norm.weight")}};
}

}  // namespace conclave
