// OLMoE, whose QK norm spans all heads.

#include "core/formats/families/common_names.h"
#include "core/formats/families/common_settings.h"
#include "core/formats/families/family.h"

namespace conclave {
namespace {

Config read_olmoe(const ConfigFile& file) {
  Config config = read_common(file, {.norm_eps = 1e-5});
  // The class sizes its norms as if there were no head_dim.
  config.model.head_dim = std::max<int64_t>(1, config.model.emb_dim / config.model.num_heads);
  config.model.qk_norm = true;
  config.model.qk_norm_scope = NormScope::width;
  config.model.qkv_clip = file.real("clip_qkv", 0);
  read_attention_bias(file, false, config.model);
  read_experts(file, "num_experts", "intermediate_size", config.moe);
  config.moe.normalize_top_k = file.flag("norm_topk_prob", false);
  return config;
}

Json write_olmoe(const Config& config) {
  const ModelConfig& model = config.model;
  return merged({write_common(config, "olmoe", "OlmoeForCausalLM"),
                 write_experts(config.moe, "num_experts", "intermediate_size"),
                 {{"attention_bias", has_attention_bias(model)},
                  {"clip_qkv", model.qkv_clip > 0 ? Json(model.qkv_clip) : Json()},
                  {"norm_topk_prob", config.moe.normalize_top_k}}});
}

}  // namespace

Family olmoe_family() {
  return {.model_type = "olmoe",
          .read_config = read_olmoe,
          .write_config = write_olmoe,
          .hugging_face = hf_moe_forms(joined({hf_attention(), hf_router()})),
          .gguf = {.architecture = "olmoe",
                   .names = gguf_names({gguf_attention(), gguf_feed_forward()}),
                   .fixed = {{"model.qkv_bias", false}, {"model.qkv_clip", 0}},
                   .needs_head = true}};
}

}  // namespace conclave
