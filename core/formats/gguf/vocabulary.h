#pragma once

#include "core/formats/gguf/metadata.h"

namespace conclave {

template <class... Parts>
[[noreturn]] void refuse_tokenizer(const Parts&... parts) {
  reject("GGUF cannot hold this model: ", parts..., ". Use --format hf");
}

// Adds the tokens, padded to `vocab_size`, and the rules by which llama.cpp splits and merges text.
// Returns a warning for each kind of text that llama.cpp gives other ids.
std::vector<std::string> describe_vocabulary(const Tokenizer& tokenizer, int64_t vocab_size,
                                             GgufMetadata& metadata);

}  // namespace conclave
