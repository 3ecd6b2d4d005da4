// One __global__ function for each warp kernel.

#include "core/kernels/cuda/launch.h"
#include "core/kernels/cuda/warp_lanes.cuh"

namespace conclave::cuda {
namespace {

// The minimum blocks per multiprocessor for __launch_bounds__; 0 lets the compiler choose. Left to
// choose, it would spill the registers of these kernels to raise occupancy.
template <class Kernel>
constexpr int least_blocks = std::is_base_of_v<warp::RouterArgs, Kernel> ? 4 : 0;
template <>
constexpr int least_blocks<warp::AttendToPages> = 4;
template <>
constexpr int least_blocks<warp::CrossEntropy> = 5;
template <>
constexpr int least_blocks<warp::SortPlace> = 5;
template <>
constexpr int least_blocks<warp::SendPlace> = 5;

template <class Kernel>
__global__ void __launch_bounds__(warps_per_block* WarpLanes::count, least_blocks<Kernel>)
    run_warps(const __grid_constant__ Kernel kernel, int64_t warps) {
  const int64_t warp = int64_t{blockIdx.x} * warps_per_block + threadIdx.x / WarpLanes::count;
  if (warp < warps) kernel(warp, WarpLanes{});
}

struct Launcher {
  int64_t warps;
  cudaStream_t stream;

  template <class Kernel>
  void operator()(const Kernel& kernel) const {
    const auto blocks = static_cast<unsigned>(ceil_div(warps, warps_per_block));
    run_warps<<<blocks, warps_per_block * WarpLanes::count, 0, stream>>>(kernel, warps);
  }
};

}  // namespace

const char* const kernels_name = "cuda";

cudaError_t launch(const warp::Kernel& kernel, int64_t warps, cudaStream_t stream) {
  if (warps == 0) return cudaSuccess;
  if (ceil_div(warps, warps_per_block) > INT32_MAX) return cudaErrorInvalidConfiguration;
  std::visit(Launcher{warps, stream}, kernel);
  return cudaGetLastError();
}

}  // namespace conclave::cuda
