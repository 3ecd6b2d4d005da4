#pragma once

// The split patterns of published tokenizers, beside GPT-2's and Qwen2's in tokenizer.h.

#include <string>

namespace conclave {

extern const char* const qwen3_5_pattern;  // Qwen2's, with combining marks as letters
extern const char* const llama3_pattern;   // also GLM's and Granite 4's
extern const char* const o200k_pattern;    // gpt-oss's and MiniMax's
extern const char* const tekken_pattern;   // Mistral's and Nemotron's
extern const char* const kimi_pattern;

// Some files write a line break in a pattern as itself, and others as an escape.
std::string escape_line_breaks(const std::string& pattern);

// Whether this is a known pattern, all of which leave no text between their matches.
bool is_known_to_match_everything(const std::string& pattern);

}  // namespace conclave
