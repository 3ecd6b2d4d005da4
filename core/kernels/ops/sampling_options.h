#pragma once

#include <cstdint>

namespace conclave {

struct SamplingOptions {
  double temperature = 1;  // 0: always the most likely token
  int64_t top_k = 0;       // 0: no limit
  double top_p = 1;
  uint64_t seed = 1;
};

}  // namespace conclave
