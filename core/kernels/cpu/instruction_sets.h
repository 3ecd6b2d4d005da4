#pragma once

#include <vector>

#include "core/kernels/cpu/routines.h"

namespace conclave::cpu {

// The SIMD builds of the inner loops that this processor can run, fastest first. Never empty.
std::vector<const Routines*> supported_routines();

// Whether this processor has AVX-512 BF16 or Arm's BF16, which make bf16 GEMMs faster than fp32
// ones.
bool has_bf16_instructions();

}  // namespace conclave::cpu
