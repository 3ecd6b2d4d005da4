// Compiled once per instruction set, with CONCLAVE_ISA naming it.

#include "core/kernels/cpu/simd/few_rows_blocks.h"
#include "core/kernels/cpu/simd/packing_blocks.h"

namespace conclave::cpu::blocks {

extern const BlockRoutines CONCLAVE_ISA;
constinit const BlockRoutines CONCLAVE_ISA = {
    .decode = decode, .pack = pack_blocks, .arrange = arrange, .multiply_few = multiply_few_blocks};

}  // namespace conclave::cpu::blocks
