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
  for_each_vector(size, [&](int64_t at, int64_t count) {
    const Vec powers = first(count, exp(load(row, at, count) - shift));
    store(out, type, at, powers, count);
    sum += powers;
  });
  return sum_of(sum);
}

[[gnu::flatten]] inline void scale(void* row, Type type, int64_t size, float factor) {
  for_each_vector(size, [&](int64_t at, int64_t count) {
    store(row, type, at, load(row, type, at, count) * factor, count);
  });
}

CONCLAVE_PORTABLE void clear(float* row, int64_t size) {
  for_each_vector(size, [&](int64_t at, int64_t count) { store(row, at, Vec{}, count); });
}

[[gnu::flatten]] inline void softmax(const ScoreBlock& block, float* log_sums) {
  const auto [begin, end] = block.positions;
  float* row = block.scores;
  for (int64_t position = begin; position < end; ++position, row += block.stride) {
    const int64_t visible = position + 1;
    float maximum = 0;
    const float sum = exponentiate(row, visible, row, Type::fp32, &maximum);
    scale(row, Type::fp32, visible, 1.0F / sum);
    clear(row + visible, end - visible);
    log_sums[position] = maximum + __builtin_logf(sum);
  }
}

[[gnu::flatten]] inline void softmax_backward(const ScoreBlock& block, const float* log_sums,
                                              float* gradients) {
  const auto [begin, end] = block.positions;
  for (int64_t position = begin; position < end; ++position) {
    float* row = block.scores + (position - begin) * block.stride;
    float* gradient = gradients + (position - begin) * block.stride;
    const int64_t visible = position + 1;
    const float log_sum = log_sums[position];
    Vec weighted{};
    for_each_vector(visible, [&](int64_t at, int64_t count) {
      const Vec probabilities = first(count, exp(load(row, at, count) - log_sum));
      store(row, at, probabilities, count);
      weighted += probabilities * load(gradient, at, count);
    });
    const float mean = sum_of(weighted);
    for_each_vector(visible, [&](int64_t at, int64_t count) {
      store(gradient, at, load(row, at, count) * (load(gradient, at, count) - mean), count);
    });
    clear(row + visible, end - visible);
    clear(gradient + visible, end - visible);
  }
}

}  // namespace
}  // namespace conclave::cpu
