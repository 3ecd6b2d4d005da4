#pragma once

#include "core/util/json.h"

namespace conclave {

// The settings in the config files beside a tokenizer, merged as transformers merges them.
struct TokenizerSettings {
  explicit TokenizerSettings(const Path& folder);

  nlohmann::json config;  // tokenizer_config.json and special_tokens_map.json
  nlohmann::json tokens;  // tokens to add, in order, in the form of tokenizer.json's added_tokens
  nlohmann::json end_of_text;  // a token's text, an id, or null
  nlohmann::json hf_metadata;  // becomes HfMetadata::tokenizer
  bool is_qwen = false;        // whether the class is Qwen's; used only without a tokenizer.json
  int64_t version;  // the tokenizer_version that this folder's data or model was made with
};

}  // namespace conclave
