#pragma once

// Tokenizers in Hugging Face's formats. One of another kind is an InputError that names the kind.

#include <optional>

#include "core/tokenizer/tokenizer.h"
#include "core/util/files.h"

namespace conclave {

SharedTokenizer bytes_tokenizer();

// For a vocabulary of our own making: it has no pattern or GPT-2's, and no normalisation.
SharedTokenizer make_tokenizer(Vocabulary vocabulary, const std::string& source);

// `json` is a tokenizer.json. Without `end_of_text`, that is the token with a customary name.
SharedTokenizer parse_tokenizer(std::string json, const std::string& source,
                                std::optional<int64_t> end_of_text);

[[nodiscard]] bool holds_tokenizer(const Path& folder);

// A tokenizer.json, a vocab.json with merges.txt beside it, or a folder with either. The
// end-of-text token is the one that tokenizer_config.json or config.json names, if they are there.
SharedTokenizer load_tokenizer(const Path& path);

// Writes tokenizer.json and tokenizer_config.json, which transformers loads.
void save_tokenizer(const Tokenizer& tokenizer, const Path& folder);

}  // namespace conclave
