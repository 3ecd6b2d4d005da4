#pragma once

#include "core/kernels/cpu/routines.h"
#include "core/kernels/cpu/simd/vector.h"

namespace conclave::cpu {
namespace {

[[gnu::flatten]] inline float exponentiate(const float* row, int64_t size, void* out, Type type,
                                           float* maximum) {
  constexpr float lowest = -__builtin_inff();
  Vec highest = splat(lowest);
  for_each_vector(size, [&](int64_t at, int64_t count) {
    highest = max(highest, first(count, load(row, at, count), lowest));
  });
  const float shift = *maximum = max_of(highest);
  Vec sum{};
  const auto run = [&](Type known) {
    for_each_vector(size, [&](int64_t at, int64_t count) {
      const Vec powers = first(count, exp_for(known, load(row, at, count) - shift));
      store(out, known, at, powers, count);
      sum += powers;
    });
  };
  type == Type::bf16 ? run(Type::bf16) : run(Type::fp32);
  return sum_of(sum);
}

[[gnu::flatten]] inline void scale(void* row, Type type, int64_t size, float factor) {
  for_each_vector(size, [&](int64_t at, int64_t count) {
    store(row, type, at, load(row, type, at, count) * factor, count);
  });
}

}  // namespace
}  // namespace conclave::cpu
