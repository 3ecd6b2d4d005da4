#pragma once

#include "core/kernels/cpu/routines.h"
#include "core/kernels/cpu/threads.h"

namespace conclave::cpu {

enum class Write : std::uint8_t { replace, add };

// Matrix products with operands rounded to `precision` and sums in fp32.
struct Multiplier {
  const Routines& simd;
  Type precision;

  // out = left·right, or out += left·right, on all available threads. One that runs alone also
  // fetches `ahead`.
  void multiply(const Matrix& left, const Matrix& right, const Matrix& out, const Extent& extent,
                Write write = Write::replace, Lookahead ahead = {}) const;

  // For a right operand that is used many times, whole or by its leading rows and columns.
  [[nodiscard]] Packed pack(const Matrix& right, int64_t depth, int64_t columns,
                            Scratch& storage) const;

  // On the calling thread.
  void multiply(const Matrix& left, const Packed& right, const Matrix& out, const Extent& extent,
                Write write = Write::replace) const;
};

CONCLAVE_PORTABLE Matrix dense(float* data, int64_t width) { return {data, Type::fp32, width}; }

}  // namespace conclave::cpu
