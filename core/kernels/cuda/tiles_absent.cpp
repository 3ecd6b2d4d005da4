// Stands in for the tiled products in a CUDA build without CUTLASS.

#include "core/kernels/cuda/tiles.h"

namespace conclave::cuda {

const bool has_tiles = false;

cudaError_t launch_sm80(const tile::Product& /*product*/, int /*blocks*/, cudaStream_t /*stream*/) {
  return cudaErrorNoKernelImageForDevice;
}

cudaError_t launch_sm90(const tile::Product& /*product*/, int /*blocks*/, cudaStream_t /*stream*/) {
  return cudaErrorNoKernelImageForDevice;
}

}  // namespace conclave::cuda
