// GLM-4.7-Flash: DeepSeek-V3's layers, with other defaults and a list of the dense ones.

#include "core/formats/families/common_names.h"
#include "core/formats/families/common_settings.h"
#include "core/formats/families/family.h"

namespace conclave {
namespace {

Config read_glm4_moe_lite(const ConfigFile& file) {
  ConfigFile filled = file.with("first_k_dense_replace", 1);
  const Json usual = {{"rms_norm_eps", 1e-5}, {"qk_nope_head_dim", 192},
                      {"v_head_dim", 256},    {"n_group", 1},
                      {"topk_group", 1},      {"routed_scaling_factor", 1.8}};
  for (const auto& [key, value] : usual.items()) filled = filled.with(key, file.get(key, value));
  if (!file.is_null("q_lora_rank"))
    filled = filled.with("q_lora_rank", file.get("q_lora_rank", 768));
  Config config = deepseek_v3_family().read_config(filled);
  ModelConfig& model = config.model;
  const nlohmann::json types = file.get("mlp_layer_types");
  if (types.is_null()) return config;
  if (!types.is_array() || std::ssize(types) != model.num_layers)
    reject(file.source(), ": mlp_layer_types must list ", plural(model.num_layers, "layer"));
  model.dense_layers.clear();
  for (int64_t layer = 0; layer < model.num_layers; ++layer) {
    if (types[layer] == "sparse") continue;
    if (types[layer] != "dense") file.unsupported("mlp_layer_types", types[layer]);
    model.dense_layers.push_back(layer);
  }
  return config;
}

Json write_glm4_moe_lite(const Config& config) {
  std::vector<std::string> types(config.model.num_layers, "sparse");
  for (const int64_t layer : config.model.dense_layers) types[layer] = "dense";
  return merged({deepseek_v3_family().write_config(config),
                 {{"architectures", {"Glm4MoeLiteForCausalLM"}},
                  {"model_type", "glm4_moe_lite"},
                  {"mlp_layer_types", types}}});
}

}  // namespace

Family glm4_moe_lite_family() {
  Family family = deepseek_v3_family();
  family.model_type = "glm4_moe_lite";
  family.read_config = read_glm4_moe_lite;
  family.write_config = write_glm4_moe_lite;
  return family;
}

}  // namespace conclave
