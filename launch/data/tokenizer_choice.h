#pragma once

#include "launch/run/stored_model.h"

namespace conclave {

// Collective. The tokenizer that the user names, or else the model's, or else that of prepared
// data, or else bytes. It carries the heritage of `base`, and `data.tokenizer` is set to its name.
SharedTokenizer choose_tokenizer(const Job& job, bool is_named,
                                 const std::optional<StoredModel>& base, DataConfig& data);

// Does nothing for a count of zero.
void warn_of_unknown_bytes(const Tokenizer& tokenizer, int64_t count);

}  // namespace conclave
