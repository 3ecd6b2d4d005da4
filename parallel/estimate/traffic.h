#pragma once

#include "parallel/estimate/rank_share.h"

namespace conclave {

// The bytes that a rank sends in one step.
struct Traffic {
  int64_t tokens;
  int64_t gradients;
  int64_t weights;
  int64_t stages;         // the residual stream and its gradient, to the neighbouring stages
  int64_t context;        // tokens for heads, and back
  int64_t copies;         // the weights of experts' copies, and their gradients
  int64_t between_hosts;  // the part of the total that leaves its host

  [[nodiscard]] int64_t total() const {
    return tokens + gradients + weights + stages + context + copies;
  }
};

Traffic estimate_traffic(const Config& config, const JobShape& job, const RankShare& share);

}  // namespace conclave
