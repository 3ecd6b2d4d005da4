#include "core/kernels/cpu/kernels.h"

namespace conclave::cpu {

std::shared_ptr<const RecurrentKernel> make_recurrent(const Routines& /*simd*/) {
  return reference_kernels().recurrent;
}

}  // namespace conclave::cpu
