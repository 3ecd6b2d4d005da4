#pragma once

#include <span>

#include "core/kernels/ops/sampling_options.h"

namespace conclave::cpu {

// As LogitsKernel::draw describes it, for one row.
int32_t sample_token(std::span<const float> logits, const SamplingOptions& options, float uniform);

}  // namespace conclave::cpu
