// The only device code: one __global__ function for each warp kernel.

#include "core/kernels/cuda/launch.h"

namespace conclave::cuda {
namespace {

struct WarpLanes {
  static constexpr int count = 32;
  static constexpr unsigned everyone = 0xffffffff;

  __device__ static int index() { return static_cast<int>(threadIdx.x) % count; }
  __device__ static void sync() { __syncwarp(); }

  template <class Value>
  __device__ static Value sum(Value value, int team = count) {
    for (int distance = team / 2; distance > 0; distance /= 2) {
      value += __shfl_xor_sync(everyone, value, distance);
    }
    return value;
  }

  template <class Value>
  __device__ static Value max(Value value) {
    for (int distance = count / 2; distance > 0; distance /= 2) {
      const Value other = __shfl_xor_sync(everyone, value, distance);
      value = other > value ? other : value;
    }
    return value;
  }
};

// The minimum blocks per multiprocessor for __launch_bounds__; 0 lets the compiler choose. Left to
// choose, it would spill the router's registers to raise occupancy.
template <class Kernel>
constexpr int least_blocks = std::is_base_of_v<warp::RouterArgs, Kernel> ? 4 : 0;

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
