#pragma once

#include "core/kernels/kernels.h"

namespace conclave {

// The GPU's kernels on the CPU. Each warp is 32 coroutines that meet at reductions and syncs, and
// products go through the column-major description that cuBLAS would get.
Kernels emulated_gpu_kernels(bool has_grouped_product);

}  // namespace conclave
