#pragma once

// The memory and traffic of the busiest rank, by arithmetic alone. Routing is taken to be even.

#include "core/config.h"

namespace conclave {

// The layout and hardware of a job, real or planned.
struct JobShape {
  int64_t ranks = 1;
  int64_t expert_group = 1;
  int64_t ranks_per_host = 1;
  bool bf16 = false;
  bool on_gpu = false;

  [[nodiscard]] int64_t element_bytes() const { return bf16 ? 2 : 4; }
};

// What the busiest rank holds, and does in one step.
struct RankShare {
  RankShare(const Config& config, const JobShape& job);

  double dense_parameters;
  double expert_parameters;
  double trained_dense;  // the parts of those two that are not frozen
  double trained_experts;
  double optimized_parameters;  // those whose optimizer state it holds
  double rounds;                // its number of micro-batches
  double micro_batch_tokens;
  double tokens;
  double served_tokens;  // the rows that its experts run on, divided by top_k
};

// All in bytes.
struct Memory {
  int64_t weights;
  int64_t gradients;
  int64_t optimizer;
  int64_t activations;
  int64_t buffers;     // temporaries of one operation or exchange
  int64_t checkpoint;  // the copy that a save writes from; a GPU's is in host memory
  int64_t runtime;     // libraries

  [[nodiscard]] int64_t state() const { return weights + gradients + optimizer; }
  [[nodiscard]] int64_t peak() const {
    return state() + activations + buffers + checkpoint + runtime;
  }
};

Memory estimate_memory(const Config& config, const JobShape& job);

// The bytes that the rank sends in one step.
struct Traffic {
  int64_t tokens;
  int64_t gradients;
  int64_t weights;
  int64_t between_hosts;  // the part of the total that leaves its host

  [[nodiscard]] int64_t total() const { return tokens + gradients + weights; }
};

Traffic estimate_traffic(const Config& config, const JobShape& job);

}  // namespace conclave
