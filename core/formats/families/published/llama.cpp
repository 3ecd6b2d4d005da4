// Llama, and the dense models of its class, such as SmolLM2. It is run as a model of one expert.

#include "core/formats/families/common_names.h"
#include "core/formats/families/common_settings.h"
#include "core/formats/families/family.h"

namespace conclave {
namespace {

Config read_llama(const ConfigFile& file) {
  Config config = read_common(file, {});
  read_attention_bias(file, false, config.model);
  config.moe.expert_dim = file.whole("intermediate_size", 1, 1 << 18);
  config.moe.expert_bias = file.flag("mlp_bias", false);
  return config;
}

Json write_llama(const Config& config) {
  return merged({write_common(config, "llama", "LlamaForCausalLM"),
                 {{"attention_bias", has_attention_bias(config.model)},
                  {"intermediate_size", config.moe.expert_dim},
                  {"mlp_bias", config.moe.expert_bias}}});
}

}  // namespace

Family llama_family() {
  return {
      .model_type = "llama",
      .read_config = read_llama,
      .write_config = write_llama,
      .hugging_face = {hf_names({hf_attention(), hf_one_expert()}, /*is_dense=*/true)},
      .gguf = {
          .architecture = "llama",
          .names = {gguf_names({gguf_attention(Layout::paired_in_heads), gguf_one_expert()}).rows,
                    /*is_dense=*/true}}};
}

}  // namespace conclave
