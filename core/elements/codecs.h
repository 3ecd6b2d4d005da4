#pragma once

// The loops behind the table's quantised rows. Each exists for every Block of blocks.h.

#include <span>

#include "core/elements/blocks.h"

namespace conclave {

template <class Block>
struct Codec {
  static void decode(const char* bytes, std::span<float> out);
  static void encode(std::span<const float> values, char* bytes);
  static bool is_sound(const char* bytes, int64_t blocks);
};

// See round_onto_blocks. `draws` are uniform in [0, 1), and the block's scales stay.
void nudge_codes(const float* values, const float* draws, Q8Block& block);
void nudge_codes(const float* values, const float* draws, Q4KBlock& block);
void nudge_codes(const float* values, const float* draws, Mxfp4Block& block);

// These two search for the scales with the least squared error. Their values must be finite.
void fit_block(const float* values, Q4KBlock& block);
void fit_block(const float* values, Q6KBlock& block);

}  // namespace conclave
