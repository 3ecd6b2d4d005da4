// The dense Qwen2 and Qwen2.5, whose queries, keys and values have biases.

#include "core/formats/families/common_names.h"
#include "core/formats/families/common_settings.h"
#include "core/formats/families/family.h"

namespace conclave {
namespace {

Config read_qwen2(const ConfigFile& file) {
  Config config = read_common(file, {.kv_heads = 32});
  config.model.qkv_bias = true;
  const int64_t first = file.whole("max_window_layers", 0, 1 << 30, 28);
  read_windows(
      file, read_qwen_window(file), [&](int64_t layer) { return layer >= first; }, config.model);
  config.moe.expert_dim = file.whole("intermediate_size", 1, 1 << 18);
  return config;
}

Json write_qwen2(const Config& config) {
  return merged({write_common(config, "qwen2", "Qwen2ForCausalLM"),
                 write_qwen_window(config.model),
                 write_layer_types(config.model),
                 {{"intermediate_size", config.moe.expert_dim}}});
}

}  // namespace

Family qwen2_family() {
  Family family = qwen3_family();
  family.model_type = family.gguf.architecture = "qwen2";
  family.read_config = read_qwen2;
  family.write_config = write_qwen2;
  family.gguf.fixed = {{"model.sliding_window", 0}};
  return family;
}

}  // namespace conclave
