#pragma once

// Counter-based randomness: a value is a function of a key and a position, so it is the same on
// whichever rank or device computes it, and there is no generator state to save.

#include <cmath>
#include <cstdint>

#include "core/util/portable.h"

namespace conclave {

// Output `counter` of the SplitMix64 sequence that starts at `key`. Also derives keys from keys.
CONCLAVE_PORTABLE constexpr uint64_t random_bits(uint64_t key, uint64_t counter) {
  uint64_t bits = key + (counter + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

// Derives a key from a key and a text.
template <class Text>
constexpr uint64_t hash_text(uint64_t key, const Text& text) {
  for (const unsigned char letter : text) key = random_bits(key, letter);
  return random_bits(key, 256);
}

enum class RandomUse : std::uint8_t { weights, step, data_order, sampling, rounding };

CONCLAVE_PORTABLE constexpr uint64_t random_key(uint64_t seed, RandomUse use) {
  return random_bits(random_bits(0, seed), static_cast<uint64_t>(use));
}

// In [0, 1), from the top 24 bits.
CONCLAVE_PORTABLE float to_uniform(uint64_t bits) {
  return static_cast<float>(static_cast<int32_t>(bits >> 40)) * 0x1p-24F;
}

CONCLAVE_PORTABLE float random_normal(uint64_t key, uint64_t counter) {
  const uint64_t bits = random_bits(key, counter);
  return sqrtf(-2.0F * logf(1.0F - to_uniform(bits))) * cosf(6.28318531F * to_uniform(bits << 24));
}

// What dropout multiplies an element by: 0, or 1 / (1 - probability).
CONCLAVE_PORTABLE float dropout_factor(uint64_t key, uint64_t counter, float probability) {
  return to_uniform(random_bits(key, counter)) < probability ? 0.0F : 1.0F / (1.0F - probability);
}

// The random numbers for one operation of the model, such as a dropout, in one micro-batch.
struct RandomSite {
  // Points to device memory, so that a replayed CUDA graph reads the current step's key.
  const int64_t* step_key = nullptr;
  uint64_t site = 0;
  int64_t first_token = 0;  // index of the micro-batch's first token among the step's tokens

  [[nodiscard]] CONCLAVE_PORTABLE uint64_t key() const { return random_bits(*step_key, site); }

  [[nodiscard]] CONCLAVE_PORTABLE uint64_t counter(int64_t token, int64_t width,
                                                   int64_t column) const {
    return (first_token + token) * width + column;
  }
};

struct Dropout {
  float probability = 0;
  RandomSite random;
  float gain = 1;  // one more factor on the elements that are kept, also without dropout
};

}  // namespace conclave
