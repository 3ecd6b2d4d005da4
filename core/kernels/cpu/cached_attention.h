#pragma once

// AttentionKernel::append and AttentionKernel::attend on the CPU, for generation.

#include "core/kernels/cpu/kernels.h"

namespace conclave::cpu {

void append_to_cache(const Routines& simd, const Tensor& qkv, const AttentionSpec& spec,
                     const KeyValueCache& cache);

Tensor attend_to_cache(const Routines& simd, const Tensor& qkv, const AttentionSpec& spec,
                       const KeyValueCache& cache);

}  // namespace conclave::cpu
