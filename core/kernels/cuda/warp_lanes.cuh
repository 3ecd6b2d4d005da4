#pragma once

#include "core/kernels/warp/matrix_product.h"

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

#ifdef __CUDACC__
  __device__ __forceinline__ static void multiply(const warp::Fragment& a, const warp::Fragment& b,
                                                  warp::Sums& c) {
    warp::multiply_fragments(a, b, c, Mma{});
  }

 private:
  struct Mma {
    CONCLAVE_PORTABLE void operator()(float& c0, float& c1, float& c2, float& c3, uint32_t a0,
                                      uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0,
                                      uint32_t b1) const {
#ifdef __CUDA_ARCH__
      asm volatile(
          "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
          "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
          : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
#endif
    }
  };
#endif
};

}  // namespace conclave::cuda
