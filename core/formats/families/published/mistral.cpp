// Mistral: Llama with one window for all layers, and no biases.

#include "core/formats/families/common_names.h"
#include "core/formats/families/common_settings.h"
#include "core/formats/families/family.h"

namespace conclave {
namespace {

Config read_mistral(const ConfigFile& file) {
  file.require("layer_types", nullptr);  // with these, transformers takes it for Ministral
  Config config = read_common(file, {.kv_heads = 8});
  if (!file.is_null("sliding_window"))
    config.model.sliding_window = file.whole("sliding_window", 1, 1 << 30, 4096);
  config.moe.expert_dim = file.whole("intermediate_size", 1, 1 << 18);
  return config;
}

Json write_mistral(const Config& config) {
  return merged({write_common(config, "mistral", "MistralForCausalLM"),
                 {{"sliding_window", write_qwen_window(config.model)["sliding_window"]},
                  {"intermediate_size", config.moe.expert_dim}}});
}

}  // namespace

Family mistral_family() {
  Family family = llama_family();
  family.model_type = "mistral";
  family.read_config = read_mistral;
  family.write_config = write_mistral;
  family.gguf.fixed = {{"model.sliding_window", 0}};
  return family;
}

}  // namespace conclave
