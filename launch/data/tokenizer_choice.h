#pragma once

#include "launch/run/stored_model.h"

namespace conclave {

// Collective. Returns the first that exists of: the tokenizer that the user named (`is_named`), the
// `base` model's, the prepared data's, and the bytes tokenizer. The result inherits the HfMetadata
// of `base`. Sets `data.tokenizer` to its name.
SharedTokenizer choose_tokenizer(const Job& job, bool is_named,
                                 const std::optional<StoredModel>& base, DataConfig& data);

// Warns that `count` bytes of the text had no token, unless `count` is zero.
void warn_of_unknown_bytes(const Tokenizer& tokenizer, int64_t count);

}  // namespace conclave
