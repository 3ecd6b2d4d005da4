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

// A series keeps the relative error small near zero, where the other form cancels.
CONCLAVE_PORTABLE Vec tanh(Vec x) {
  const Vec square = x * x;
  Vec series = splat(62.0F / 2835);
  series = series * square - 17.0F / 315;
  series = series * square + 2.0F / 15;
  series = series * square - 1.0F / 3;
  return square < 0.09F ? x + x * square * series : 1.0F - 2.0F / (exp(2.0F * x) + 1.0F);
}

[[gnu::flatten]] inline void cap_logits(float* row, int64_t size, float cap) {
  for_each_vector(size, [&](int64_t at, int64_t count) {
    store(row, at, cap * tanh(load(row, at, count) * (1 / cap)), count);
  });
}

[[gnu::flatten]] inline void cap_logits_backward(const float* capped, int64_t size, float cap,
                                                 void* d_row, Type type) {
  for_each_vector(size, [&](int64_t at, int64_t count) {
    const Vec share = load(capped, at, count) * (1 / cap);
    store(d_row, type, at, load(d_row, type, at, count) * (1.0F - share * share), count);
  });
}

[[gnu::flatten]] inline void scale(void* row, Type type, int64_t size, float factor) {
  for_each_vector(size, [&](int64_t at, int64_t count) {
    store(row, type, at, load(row, type, at, count) * factor, count);
  });
}

}  // namespace
}  // namespace conclave::cpu
