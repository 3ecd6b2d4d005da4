#pragma once

#include "core/tokenizer/tokenizer.h"
#include "core/util/files.h"

namespace conclave {

// Where tokenized text and fetched tokenizers are kept: $CONCLAVE_CACHE, or ~/.cache/conclave.
Path cache_folder();

// `name` is "bytes", a file, a folder, or else a Hub name with an optional @REVISION. A Hub
// tokenizer comes from Hugging Face's cache or Conclave's, or is downloaded. `key` names the
// setting in messages.
SharedTokenizer find_tokenizer(const std::string& name, const std::string& key);

}  // namespace conclave
