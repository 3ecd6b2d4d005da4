// Stands in for the rest of this folder in a build without CUDA.

#include "core/kernels/device.h"
#include "core/kernels/trace.h"
#include "core/util/error.h"

namespace conclave {

int gpu_count() { return 0; }

std::unique_ptr<Device> open_gpu(int /*index*/) {
  reject("parallel.device is cuda, but this build has no CUDA support. Build it with ",
         "`scripts/build cuda`, or set parallel.device to cpu or auto");
}

bool has_cuda() { return false; }
std::string cuda_version() { return "not built in"; }

void push_profiler_range(const char* /*name*/) {}
void pop_profiler_range() {}

}  // namespace conclave
