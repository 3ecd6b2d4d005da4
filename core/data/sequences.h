#pragma once

#include <optional>

#include "core/data/corpus.h"

namespace conclave {

// Where `index` goes in a seeded permutation of [0, size). It takes constant memory.
int64_t permute(int64_t index, int64_t size, uint64_t key);

// A corpus as an endless list of sequences, epoch after epoch. Sequence i of the corpus is tokens
// [i·T, i·T + T]: T inputs and their T targets. A corpus shorter than that is one short sequence.
class Sequences {
 public:
  // With a seed, each epoch has an order of its own. The corpus needs at least two tokens.
  Sequences(Corpus corpus, int64_t context_length, int64_t vocab_size,
            std::optional<uint64_t> shuffle_seed = {});

  [[nodiscard]] int64_t length() const { return length_; }
  [[nodiscard]] int64_t per_epoch() const { return (corpus_.size() - 1) / length_; }

  // Writes length() + 1 tokens for each of `count` sequences, from place `first` in the list.
  void read(int64_t first, int64_t count, int32_t* out) const;

 private:
  Corpus corpus_;
  int64_t length_;
  int64_t vocab_size_;
  std::optional<uint64_t> shuffle_seed_;
};

}  // namespace conclave
