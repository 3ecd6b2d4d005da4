#pragma once

#include "core/config.h"

namespace conclave {

// Steps count from 1. The warm-up reaches `lr` at step warmup_steps, and the decay reaches
// `min_lr` at the last step.
double learning_rate(const OptimizerConfig& config, int64_t step, int64_t total_steps);

}  // namespace conclave
