#pragma once

#include <cstdint>

// CONCLAVE_PORTABLE marks functions that host and GPU code share. They are always inlined, because
// sources built for wider CPU instruction sets use them too, and the linker must not pick such a
// copy for code that has to run on any CPU.
#ifdef __CUDACC__
#define CONCLAVE_PORTABLE __host__ __device__ __forceinline__
#else
#define CONCLAVE_PORTABLE [[gnu::always_inline]] inline
#endif

// A GPU keeps a small array in registers only if the loops that index it are unrolled.
#ifdef __CUDA_ARCH__
#define CONCLAVE_UNROLL _Pragma("unroll")
#define CONCLAVE_NO_UNROLL _Pragma("unroll 1")
#else
#define CONCLAVE_UNROLL
#define CONCLAVE_NO_UNROLL
#endif

namespace conclave {

CONCLAVE_PORTABLE constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

CONCLAVE_PORTABLE constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

CONCLAVE_PORTABLE constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

template <class To, class From>
CONCLAVE_PORTABLE To same_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace conclave
