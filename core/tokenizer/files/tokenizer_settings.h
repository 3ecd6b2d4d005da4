#pragma once

#include "core/util/json.h"

namespace conclave {

// The settings in the config files beside a tokenizer, merged as transformers merges them.
struct TokenizerSettings {
  explicit TokenizerSettings(const Path& folder);

  nlohmann::json config;  // tokenizer_config.json and special_tokens_map.json
  nlohmann::json tokens;  // tokens to add, in order, in the form of tokenizer.json's added_tokens
  nlohmann::json end_of_text;             // a token's text, an id, or null
  nlohmann::json hf_metadata;             // becomes HfMetadata::tokenizer
  const char* pattern_of_qwen = nullptr;  // if the class is Qwen's; used only for a vocab.json
  int64_t version;  // the tokenizer_version that this folder's data or model was made with
};

// config.json. If it wraps a text model, this has that model's settings, but the wrapper's token
// ids.
nlohmann::json read_text_model_settings(const Path& folder);

}  // namespace conclave
