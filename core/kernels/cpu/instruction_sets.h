#pragma once

#include <vector>

#include "core/kernels/cpu/routines.h"

namespace conclave::cpu {

// The builds of the inner loops that this processor can run, fastest first. Never empty.
std::vector<const Routines*> supported_routines();

// Whether bf16 products are faster than fp32 ones here.
bool has_bf16_instructions();

}  // namespace conclave::cpu
