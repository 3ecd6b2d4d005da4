#pragma once

#include <cuda_runtime_api.h>

#include "core/kernels/warp/kernel.h"

namespace conclave::cuda {

constexpr int warps_per_block = 4;

// The name of these kernels in the summary that a run prints at its start.
extern const char* const kernels_name;

// Queues the kernel, and returns the launch's status.
cudaError_t launch(const warp::Kernel& kernel, int64_t warps, cudaStream_t stream);

}  // namespace conclave::cuda
