// NVTX ranges for NVIDIA's profilers. They do nothing in a build without the NVTX header.

#include "core/kernels/support/trace.h"

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>

#include <string>
#endif

namespace conclave {

#ifdef NVTX_VERSION
void push_profiler_range(const char* name, int64_t number) {
  nvtxRangePushA(number < 0 ? name : (name + (" " + std::to_string(number))).c_str());
}

void pop_profiler_range() { nvtxRangePop(); }
#else
void push_profiler_range(const char* /*name*/, int64_t /*number*/) {}
void pop_profiler_range() {}
#endif

}  // namespace conclave
