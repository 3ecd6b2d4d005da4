#pragma once

#include <cuda_runtime_api.h>

#include "core/kernels/warp/kernel.h"

namespace conclave::cuda {

// Queues the kernel, and returns the launch's status.
cudaError_t launch(const warp::Kernel& kernel, int64_t warps, cudaStream_t stream);

}  // namespace conclave::cuda
