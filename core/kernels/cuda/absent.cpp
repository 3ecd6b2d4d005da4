// Stands in for the rest of this folder in a build without CUDA.

#include "core/kernels/cuda/libraries.h"
#include "core/kernels/device.h"
#include "core/kernels/support/trace.h"
#include "core/util/error.h"

namespace conclave {

int gpu_count() { return 0; }

std::unique_ptr<Device> open_gpu(int /*index*/) {
  reject("parallel.device is cuda, but this build has no CUDA support. Build it with ",
         "`scripts/build cuda`, install the CUDA package, or set parallel.device to cpu or auto");
}

bool has_cuda() { return false; }
std::string cuda_version() { return "not built in"; }

void cuda::try_nvrtc() { fail("this build has no CUDA support"); }
std::map<std::string, std::string> cuda::loaded_libraries() { return {}; }

void push_profiler_range(const char* /*name*/, int64_t /*number*/) {}
void pop_profiler_range() {}

}  // namespace conclave
