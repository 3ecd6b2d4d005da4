#include "core/data/sequences.h"

#include <bit>
#include <utility>

#include "core/util/random.h"

namespace conclave {

constexpr int share_bits = 62;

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

Sequences::Sequences(std::vector<WeightedCorpus> sources, int64_t context_length,
                     int64_t vocab_size, std::optional<uint64_t> shuffle_seed)
    : sources_(std::move(sources)),
      shares_(sources_.size()),
      length_(context_length),
      vocab_size_(vocab_size),
      shuffle_seed_(shuffle_seed) {
  double weight_from_here = 0;
  for (size_t i = sources_.size(); i-- > 0;) {
    weight_from_here += sources_[i].weight;
    shares_[i] =
        static_cast<uint64_t>(std::ldexp(sources_[i].weight / weight_from_here, share_bits));
    length_ = std::min(length_, sources_[i].corpus.size() - 1);
  }
}

int64_t Sequences::per_epoch() const {
  int64_t count = 0;
  for (const WeightedCorpus& source : sources_) count += (source.corpus.size() - 1) / length_;
  return count;
}

void Sequences::read(int64_t first, int64_t count, int32_t* out) const {
  for (int64_t i = 0; i < count; ++i, out += length_ + 1) {
    // A source takes a place when its share of the places so far passes a whole number.
    // The places that it leaves are offered to the next, and the last takes all.
    size_t source = 0;
    int64_t place = first + i;
    const auto taken = [&](int64_t places) {
      return static_cast<int64_t>(static_cast<__uint128_t>(places) * shares_[source] >> share_bits);
    };
    for (; taken(place + 1) == taken(place); ++source) place -= taken(place);
    place = taken(place);

    const Corpus& corpus = sources_[source].corpus;
    const int64_t epoch_size = (corpus.size() - 1) / length_;
    int64_t sequence = place % epoch_size;
    if (shuffle_seed_) {
      const uint64_t key = random_bits(random_key(*shuffle_seed_, RandomUse::data_order), source);
      sequence = permute(sequence, epoch_size, random_bits(key, place / epoch_size));
    }
    corpus.read(sequence * length_, std::span(out, length_ + 1), vocab_size_);
  }
}

}  // namespace conclave
