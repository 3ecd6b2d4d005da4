// Conclave's warp kernels, compiled for the emulated warp.

#include "tests/simulator/warp/warp.h"

namespace conclave::simulator {

Entry entry_of(const warp::Kernel& kernel) {
  return std::visit([]<class Kernel>(const Kernel&) { return entry<Kernel>(); }, kernel);
}

}  // namespace conclave::simulator
