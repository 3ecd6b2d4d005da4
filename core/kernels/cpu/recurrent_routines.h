#pragma once

#include "core/kernels/cpu/routines.h"

namespace conclave::cpu {

struct RecurrentRoutines {};

}  // namespace conclave::cpu
