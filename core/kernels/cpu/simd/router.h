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

template <class Stage>
[[gnu::flatten]] void route(const Stage& shared, int64_t block) {
  const Stage stage = shared;  // a copy, which the stage's stores cannot alias
  stage(block, VectorLane{});
}

}  // namespace
}  // namespace conclave::cpu
