#pragma once

// Tries a fused operation on a run's real shapes before the run relies on it. A fault in a kernel
// can ruin the process's CUDA context, or never return, so run this in a process of its own.

#include "core/kernels/gpu/kernels.h"

namespace conclave::gpu {

// One rank's work in a micro-batch.
struct TrialShape {
  int64_t tokens;
  int64_t width;
  int64_t experts;  // that the rank holds
  int64_t top_k;
  int64_t expert_width;
  Activation activation;
  int64_t vocabulary;
  bool exact_gradients;
  bool expert_bias;
  int64_t lora_rank;     // above 0, the experts are frozen and have adapters
  bool is_inference;     // only the experts' forward pass is tried
  int64_t routed_width;  // of the experts' rows
  float logit_cap;
  ElementType up_format = ElementType::bf16;
  ElementType down_format = ElementType::bf16;
};

struct TrialResult {
  std::string fault;  // what was wrong, or empty if every check passed
  // A forward and a backward pass on each route; zero if there is a fault.
  double fused_seconds = 0;
  double library_seconds = 0;
};

// Compares every output with the reference kernels on the same GPU, and two runs with each other
// bit for bit. Gradients start from values that are not zero, and outputs lie between guard values.
// The experts are tried with even loads, with one taking all, and with groups around a tile's size.
TrialResult run_trial(Fusable operation, const TrialShape& shape, const SharedRunner& runner,
                      at::Device device);

}  // namespace conclave::gpu
