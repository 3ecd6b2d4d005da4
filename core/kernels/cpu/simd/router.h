#pragma once

// Runs the GPU's router kernels on the CPU. Each warp is a single lane, whose loops the compiler
// vectorises.

#include "core/kernels/cpu/simd/softmax.h"

namespace conclave::cpu {
namespace {

struct VectorLane : warp::SingleLane {};

// This overload replaces the router's generic log_sum_exp, whose expf calls would not vectorise.
CONCLAVE_PORTABLE float log_sum_exp(const float* values, int64_t size, float* softmax,
                                    VectorLane /*lane*/) {
  float maximum = 0;
  const float sum = exponentiate(values, size, softmax, Type::fp32, &maximum);
  scale(softmax, Type::fp32, size, 1 / sum);
  return maximum + __builtin_logf(sum);
}

// The CPU's form of warp::for_each_largest reads the values once, and not once for each place. It
// keeps the best key of each column of a table, and searches only the winner's column again.
template <class Take>
CONCLAVE_PORTABLE void for_each_largest(const float* values, int64_t size, int64_t count, Take take,
                                        VectorLane /*lane*/) {
  constexpr int64_t width = 64;
  const int64_t columns = smaller(size, width);
  uint64_t best[width];  // no key is 0
  for (int64_t i = 0; i < columns; ++i) best[i] = warp::sort_key(values[i], i);
  for (int64_t first = width; first < size; first += width) {
    for (int64_t i = 0; i < smaller(width, size - first); ++i) {
      const uint64_t own = warp::sort_key(values[first + i], first + i);
      best[i] = own > best[i] ? own : best[i];
    }
  }
  for (int64_t place = 0; place < count; ++place) {
    uint64_t winner = 0;
    for (int64_t i = 0; i < columns; ++i) winner = best[i] > winner ? best[i] : winner;
    take(place, warp::expert_at(winner));
    const int64_t column = warp::expert_at(winner) % width;
    uint64_t next = 0;
    for (int64_t i = column; i < size; i += width) {
      const uint64_t own = warp::sort_key(values[i], i);
      next = own < winner && own > next ? own : next;
    }
    best[column] = next;
  }
}

template <class Stage>
[[gnu::flatten]] void route(const Stage& shared, int64_t block) {
  const Stage stage = shared;  // a copy, which the stage's stores cannot alias
  stage(block, VectorLane{});
}

}  // namespace
}  // namespace conclave::cpu
