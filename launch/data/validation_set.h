#pragma once

#include "core/data/tokens/sequences.h"

namespace conclave {

struct ValidationSet {
  std::string name;  // empty if data.validation_names is
  Sequences sequences;
  // The length of each token's text, which is 0 for a special token. Empty if it is not known.
  std::vector<int64_t> token_bytes;
};

}  // namespace conclave
