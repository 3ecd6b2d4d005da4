// Compiled once per instruction set, with CONCLAVE_ISA naming it.

#include "core/kernels/cpu/recurrent_routines.h"

#include "core/kernels/cpu/simd/recurrent_chunk.h"
#include "core/kernels/cpu/simd/recurrent_tokens.h"

namespace conclave::cpu::recurrent {

extern const RecurrentRoutines CONCLAVE_ISA;
constinit const RecurrentRoutines CONCLAVE_ISA = {.convolve = convolve,
                                                  .convolve_backward = convolve_backward,
                                                  .set_length = set_length,
                                                  .set_length_backward = set_length_backward,
                                                  .weigh_chunk = weigh_chunk,
                                                  .weigh_chunk_backward = weigh_chunk_backward,
                                                  .add_triangular = add_triangular,
                                                  .combine = combine,
                                                  .fade = fade,
                                                  .step = step,
                                                  .gated_norm = gated_norm,
                                                  .gated_norm_backward = gated_norm_backward};

}  // namespace conclave::cpu::recurrent
