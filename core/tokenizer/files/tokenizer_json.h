#pragma once

// The contents of a tokenizer.json. For use within with_json, which names the file of a wrong type.

#include "core/tokenizer/tokenizer.h"
#include "core/util/json.h"

namespace conclave {

// All but the end-of-text token, which that file does not name.
Vocabulary parse_vocabulary(const nlohmann::json& file, const std::string& source);

// With GPT-2's pattern or none, and no normalisation.
nlohmann::json tokenizer_json(const nlohmann::json& ids, const nlohmann::json& merges, bool splits);

// Sets Qwen's pattern and normalisation.
void split_as_qwen(nlohmann::json& file);

// Sets a post-processor. Each side is the text of an added token, or null.
void surround(nlohmann::json& file, const nlohmann::json& before, const nlohmann::json& after);

// Numbers the file's added tokens and then `tokens` as the tokenizers library does, and leaves out
// those of `tokens` whose id would reach `most`. Returns whether the file has changed.
bool add_tokens(nlohmann::json& file, const nlohmann::json& tokens, int64_t most);

}  // namespace conclave
