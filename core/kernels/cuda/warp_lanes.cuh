#pragma once

namespace conclave::cuda {

// The `lanes` interface of warp/lanes.h, for a CUDA warp.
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

}  // namespace conclave::cuda
