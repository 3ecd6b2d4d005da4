#pragma once

#include "core/tokenizer/tokenizer.h"

namespace conclave {

using WordCounts = std::unordered_map<std::string, int64_t>;

// Adds the words of `text`, which is valid UTF-8, as GPT-2's pattern splits them.
void count_words(std::string_view text, WordCounts& counts);

// Trains BPE: merges the most frequent pair until there are `size` tokens or no pairs are left.
// Ties go to the pair with the lower ids, so the result depends on the counts alone.
Vocabulary learn_vocabulary(const WordCounts& counts, int64_t size);

}  // namespace conclave
