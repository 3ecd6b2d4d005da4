#pragma once

#include <optional>

#include "core/data/tokens/corpus.h"

namespace conclave {

// Where `index` goes in a seeded permutation of [0, size). It takes constant memory.
int64_t permute(int64_t index, int64_t size, uint64_t key);

struct WeightedCorpus {
  Corpus corpus;
  double weight = 1;             // above zero
  int64_t start = 0;             // the sequences that it had given when the mix began
  std::optional<int64_t> order;  // tells its shuffle from the others'; by default, its index
};

// How many of a mix's first `places` go to each source.
std::vector<int64_t> share_out(int64_t places, const std::vector<double>& weights);

// Corpora as one endless list of sequences. Sequence i of a corpus is tokens [i·T, i·T + T]:
// T inputs and their T targets. The corpora take turns in proportion to their weights, each going
// through epochs of its own. What is at a place in the list depends on nothing but that place.
class Sequences {
 public:
  // With a seed, each epoch has an order of its own. Every corpus needs at least two tokens, and
  // one that is shorter than a sequence shortens them all.
  // The list begins at place `first_place`.
  Sequences(std::vector<WeightedCorpus> sources, int64_t context_length, int64_t vocab_size,
            std::optional<uint64_t> shuffle_seed = {}, int64_t first_place = 0);

  // A list whose epoch is `count` sequences of this one's first, evenly spaced.
  [[nodiscard]] Sequences sample(int64_t count) const;
  // A list whose epoch is `count` sequences of this one, from place `first`.
  [[nodiscard]] Sequences part(int64_t first, int64_t count) const;

  [[nodiscard]] int64_t length() const { return length_; }
  // Different sequences, in all corpora together.
  [[nodiscard]] int64_t per_epoch() const { return per_epoch_; }

  // Writes length() + 1 tokens for each of `count` sequences, from place `first` in the list.
  void read(int64_t first, int64_t count, int32_t* out) const;

 private:
  std::vector<WeightedCorpus> sources_;
  std::vector<uint64_t> shares_;  // of the places that the sources before it leave, in 2^-62
  int64_t length_;
  int64_t vocab_size_;
  std::optional<uint64_t> shuffle_seed_;
  int64_t per_epoch_ = 0;
  // Place p of the list is place (p + offset) · stride of the mix.
  int64_t offset_;
  double stride_ = 1;
};

}  // namespace conclave
