#pragma once

#include <cstdint>
#include <span>

namespace conclave {

struct SamplingOptions {
  double temperature = 1;  // 0: always the most likely token
  int64_t top_k = 0;       // 0: no limit
  double top_p = 1;
  uint64_t seed = 1;
};

// Draws the token at `position` of a continuation. The result depends on the arguments alone.
int32_t sample_token(std::span<const float> logits, const SamplingOptions& options,
                     int64_t position);

}  // namespace conclave
