// Compiled once per instruction set, with CONCLAVE_ISA naming it.

#include "core/kernels/cpu/recurrent_routines.h"

namespace conclave::cpu::recurrent {

extern const RecurrentRoutines CONCLAVE_ISA;
constinit const RecurrentRoutines CONCLAVE_ISA = {};

}  // namespace conclave::cpu::recurrent
