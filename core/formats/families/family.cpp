#include "core/formats/families/family.h"

#include "core/fields.h"

namespace conclave {
namespace {

// Export takes the first that fits, so the stock classes come before our own.
const std::vector<Family>& families() {
  static const std::vector all{qwen3_moe_family(), qwen3_family(), conclave_family()};
  return all;
}

// The values of the keys, with one spelling for each effect.
Json effective_values(Config config) {
  MoeConfig& moe = config.moe;
  if (moe.top_groups == moe.num_groups) moe.top_groups = moe.num_groups = 1;
  return values_by_key(config);
}

}  // namespace

const Family& family_of(const ConfigFile& file) {
  const std::string model_type = file.get("model_type", "");
  std::string published;
  for (const Family& family : families()) {
    if (family.model_type == model_type) return family;
    if (!family.modelling_file)
      published += concat(published.empty() ? "" : ", ", family.model_type);
  }
  reject(file.source(), ": model_type is \"", model_type, "\"; Conclave reads ", published);
}

std::string lost_setting(const Family& family, const Config& config) {
  const Json wanted = effective_values(config);
  const Json kept = effective_values(family.read_config(
      {nlohmann::json(family.write_config(config)), "the exported config.json"}));
  for (const auto& [key, value] : wanted.items()) {
    if (role_of(key) != KeyRole::inference || value == kept.at(key)) continue;
    return concat(key, " is ", value.is_string() ? value.get<std::string>() : to_line(value));
  }
  return "";
}

const Family& family_for(const Config& config, ExportFormat format) {
  const bool as_gguf = format == ExportFormat::gguf;
  std::string reasons;
  for (const Family& family : families()) {
    if (!family.write_config || (as_gguf && family.gguf_architecture.empty())) continue;
    const std::string lost = lost_setting(family, config);
    if (lost.empty()) return family;
    reasons += concat(reasons.empty() ? "" : "; ", lost, ", which ",
                      as_gguf ? concat("llama.cpp's ", family.gguf_architecture)
                              : concat("the ", family.model_type, " class"),
                      " lacks");
  }
  reject(as_gguf ? "GGUF" : "transformers", " cannot hold this model, because ", reasons,
         as_gguf ? ". Use --format hf" : "");
}

}  // namespace conclave
