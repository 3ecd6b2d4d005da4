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

CONCLAVE_PORTABLE void clear_outside(float* row, Range visible, int64_t columns) {
  clear(row, visible.begin);
  clear(row + visible.end, columns - visible.end);
}

[[gnu::flatten]] inline void softmax(const ScoreBlock& block, float* log_sums) {
  const auto [begin, end] = block.positions;
  float* row = block.scores;
  for (int64_t position = begin; position < end; ++position, row += block.stride) {
    const Range visible = block.visible_columns(position);
    float* scores = row + visible.begin;
    float maximum = 0;
    const float sum = exponentiate(scores, visible.size(), scores, Type::fp32, &maximum);
    float log_sum = maximum + __builtin_logf(sum);
    float factor = 1.0F / sum;
    if (block.sink) {
      const float gap = __builtin_fabsf(log_sum - *block.sink);
      log_sum = __builtin_fmaxf(log_sum, *block.sink) + __builtin_log1pf(__builtin_expf(-gap));
      factor = __builtin_expf(maximum - log_sum);
    }
    scale(scores, Type::fp32, visible.size(), factor);
    clear_outside(row, visible, block.columns());
    log_sums[position] = log_sum;
  }
}

[[gnu::flatten]] inline float softmax_backward(const ScoreBlock& block, const float* log_sums,
                                               float* gradients) {
  const auto [begin, end] = block.positions;
  float d_sink = 0;
  for (int64_t position = begin; position < end; ++position) {
    const Range visible = block.visible_columns(position);
    const int64_t start = (position - begin) * block.stride;
    float* row = block.scores + start + visible.begin;
    float* gradient = gradients + start + visible.begin;
    const float log_sum = log_sums[position];
    Vec weighted{};
    for_each_vector(visible.size(), [&](int64_t at, int64_t count) {
      const Vec probabilities = first(count, exp(load(row, at, count) - log_sum));
      store(row, at, probabilities, count);
      weighted += probabilities * load(gradient, at, count);
    });
    const float mean = sum_of(weighted);
    for_each_vector(visible.size(), [&](int64_t at, int64_t count) {
      store(gradient, at, load(row, at, count) * (load(gradient, at, count) - mean), count);
    });
    clear_outside(block.scores + start, visible, block.columns());
    clear_outside(gradients + start, visible, block.columns());
    if (block.sink) d_sink -= __builtin_expf(*block.sink - log_sum) * mean;
  }
  return d_sink;
}

}  // namespace
}  // namespace conclave::cpu
