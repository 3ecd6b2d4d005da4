#pragma once

// Reads and edits a parsed tokenizer.json. Call these inside with_json, which turns a JSON type
// error into an InputError that names the file.

#include "core/tokenizer/tokenizer.h"
#include "core/util/json.h"

namespace conclave {

// Leaves `end_of_text` unset, because tokenizer.json does not name that token.
Vocabulary parse_vocabulary(const nlohmann::json& file, const std::string& source);

// Builds a tokenizer.json with no normalisation, and with GPT-2's split pattern if `splits`.
nlohmann::json tokenizer_json(const nlohmann::json& ids, const nlohmann::json& merges, bool splits);

// Makes `pattern` the one split of a byte-level tokenizer.
void set_split_pattern(nlohmann::json& file, const std::string& pattern);

// Sets a post-processor that puts `before` and `after` around each text. Each is the text of a
// token, a list of them, or null for none.
void set_post_processor(nlohmann::json& file, const nlohmann::json& before,
                        const nlohmann::json& after);

// Assigns ids to the file's added tokens and then to `tokens`, as the tokenizers library does.
// Entries of `tokens` whose id would be >= `most` are dropped. Returns whether `file` has changed.
bool add_tokens(nlohmann::json& file, const nlohmann::json& tokens, int64_t most);

}  // namespace conclave
