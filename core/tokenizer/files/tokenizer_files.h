#pragma once

// Tokenizers in Hugging Face's formats. One of another kind is an InputError that names the kind.

#include "core/tokenizer/tokenizer.h"
#include "core/util/files.h"

namespace conclave {

SharedTokenizer bytes_tokenizer();

// For a vocabulary of our own making: it has no pattern or GPT-2's, and no normalisation.
SharedTokenizer make_tokenizer(Vocabulary vocabulary, const std::string& source);

// A JSON object that, with `tokenizer.json()`, is all of the tokenizer: for checkpoints and ranks.
std::string tokenizer_record(const Tokenizer& tokenizer);

// A record without a version is of version 1. Other fields in it are ignored.
SharedTokenizer restore_tokenizer(std::string json, const std::string& record,
                                  const std::string& source);

[[nodiscard]] bool holds_tokenizer(const Path& folder);

// A tokenizer.json, a vocab.json with merges.txt beside it, or a folder with either. The files
// beside it count as they do in transformers: for special and added tokens, and the chat template.
SharedTokenizer load_tokenizer(const Path& path);

// That of a Hugging Face model, or else bytes, with the model's own heritage too.
SharedTokenizer load_model_tokenizer(const Path& folder);

// Writes tokenizer.json and tokenizer_config.json, which transformers loads.
void save_tokenizer(const Tokenizer& tokenizer, const Path& folder);

}  // namespace conclave
