#pragma once

#include "core/util/json.h"

namespace conclave {

// What the files beside a tokenizer say about it, put together as transformers does.
struct TokenizerSettings {
  explicit TokenizerSettings(const Path& folder);

  nlohmann::json config;       // tokenizer_config.json and special_tokens_map.json
  nlohmann::json tokens;       // to be added, in order, each as tokenizer.json lists one
  nlohmann::json end_of_text;  // a token's text, an id, or null
  nlohmann::json heritage;     // Heritage::tokenizer
  bool is_qwen = false;        // by its class, which matters where there is no tokenizer.json
  int64_t version;             // of the reading that made this folder's data or model
};

}  // namespace conclave
