#pragma once

// A tiktoken.model lists tokens in the order in which they are merged. Its split pattern and its
// special tokens are in the model's own Python class, of which Conclave knows Kimi's.

#include "core/util/json.h"

namespace conclave {

inline constexpr const char* tiktoken_file_name = "tiktoken.model";

// Whether the folder has that file, and a tokenizer_config.json that names Kimi's class.
bool holds_kimi_tokenizer(const Path& folder);

// The text of a tokenizer.json that gives the ids of Kimi's class. `config` is its
// tokenizer_config.json. A damaged file is an InputError that names the line.
std::string json_from_tiktoken_file(const Path& file, const nlohmann::json& config);

}  // namespace conclave
