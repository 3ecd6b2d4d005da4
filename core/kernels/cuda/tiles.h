#pragma once

#include <cuda_runtime_api.h>

#include "core/kernels/tile/product.h"

namespace conclave::cuda {

// Whether this build has the tiled products. It has them if CUTLASS was found.
extern const bool has_tiles;

// Each queues the product as `blocks` thread blocks, which share its tiles, and returns the
// launch's status. The first runs on SM80 and every later GPU, and the second only on SM90.
cudaError_t launch_sm80(const tile::Product& product, int blocks, cudaStream_t stream);
cudaError_t launch_sm90(const tile::Product& product, int blocks, cudaStream_t stream);

}  // namespace conclave::cuda
