#pragma once

#include "core/tokenizer/tokenizer.h"
#include "core/util/files.h"

namespace conclave {

// Where tokenized text and fetched tokenizers are kept: $CONCLAVE_CACHE, or ~/.cache/conclave.
Path cache_folder();

// `name` is bytes, a file or folder, or else a name on the Hugging Face Hub, which is taken from
// Hugging Face's cache or ours, or fetched. `key` is the setting or option, for messages.
SharedTokenizer find_tokenizer(const std::string& name, const std::string& key);

}  // namespace conclave
