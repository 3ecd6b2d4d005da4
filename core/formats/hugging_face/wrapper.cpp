#include "core/formats/hugging_face/wrapper.h"

namespace conclave {

const Wrapper* wrapper_of(const nlohmann::json& config) {
  constexpr Prefixes usual{"model.language_model."};
  static constexpr std::array all{
      Wrapper{"qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text", usual},
      Wrapper{"qwen3_5", "Qwen3_5ForConditionalGeneration", "qwen3_5_text", usual},
      Wrapper{"gemma4", "Gemma4ForConditionalGeneration", "gemma4_text", usual},
      Wrapper{"kimi_k25",
              "Kimi_K25ForConditionalGeneration",
              "deepseek_v3",
              {"language_model.model.", "language_model.lm_head."}}};
  const nlohmann::json model_type = config.value("model_type", nlohmann::json());
  const auto* found = std::ranges::find_if(
      all, [&](const Wrapper& one) { return model_type == std::string(one.model_type); });
  return found == all.end() ? nullptr : found;
}

nlohmann::json text_settings(const nlohmann::json& config) {
  const Wrapper* wrapper = wrapper_of(config);
  if (!wrapper) return config;
  nlohmann::json text = config.at("text_config");
  text.emplace("model_type", wrapper->text_type);
  for (const char* key : {"tie_word_embeddings", "quantization_config", "conclave"}) {
    if (!config.value(key, nlohmann::json()).is_null()) text[key] = config[key];
  }
  return text;
}

}  // namespace conclave
