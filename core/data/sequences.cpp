#include "core/data/sequences.h"

#include <bit>
#include <utility>

#include "core/util/random.h"

namespace conclave {

// A Feistel network permutes a power of four; applying it again until the result is in range
// permutes the range.
int64_t permute(int64_t index, int64_t size, uint64_t key) {
  constexpr int rounds = 6;
  const auto half_bits = (std::bit_width(static_cast<uint64_t>(size)) + 1) / 2;
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  auto value = static_cast<uint64_t>(index);
  do {
    uint64_t high = value >> half_bits;
    uint64_t low = value & mask;
    for (int round = 0; round < rounds; ++round) {
      high = std::exchange(low, high ^ (random_bits(random_bits(key, round), low) & mask));
    }
    value = high << half_bits | low;
  } while (std::cmp_greater_equal(value, size));
  return static_cast<int64_t>(value);
}

Sequences::Sequences(Corpus corpus, int64_t context_length, int64_t vocab_size,
                     std::optional<uint64_t> shuffle_seed)
    : corpus_(std::move(corpus)),
      length_(std::min(context_length, corpus_.size() - 1)),
      vocab_size_(vocab_size),
      shuffle_seed_(shuffle_seed) {}

void Sequences::read(int64_t first, int64_t count, int32_t* out) const {
  for (int64_t place = first; place < first + count; ++place, out += length_ + 1) {
    int64_t sequence = place % per_epoch();
    if (shuffle_seed_) {
      const uint64_t key = random_key(*shuffle_seed_, RandomUse::data_order);
      sequence = permute(sequence, per_epoch(), random_bits(key, place / per_epoch()));
    }
    corpus_.read(sequence * length_, std::span(out, length_ + 1), vocab_size_);
  }
}

}  // namespace conclave
