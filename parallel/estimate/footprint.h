#pragma once

// The memory and traffic of the busiest rank, by arithmetic alone. Routing is taken to be even.

#include "core/config.h"

namespace conclave {

// A job that need not exist.
struct JobShape {
  int64_t ranks = 1;
  int64_t expert_group = 1;
  int64_t ranks_per_host = 1;
  bool bf16 = false;
  bool on_gpu = false;

  [[nodiscard]] int64_t element_bytes() const { return bf16 ? 2 : 4; }
};

// What that rank holds and does in a step.
struct RankShare {
  RankShare(const Config& config, const JobShape& job);

  double dense_parameters;
  double expert_parameters;
  double optimized_parameters;  // whose optimizer state it has
  double rounds;                // micro-batches
  double micro_batch_tokens;
  double tokens;
  double served_tokens;  // tokens' worth of expert work that it does
};

// Bytes.
struct Memory {
  int64_t weights;
  int64_t gradients;
  int64_t optimizer;
  int64_t activations;
  int64_t buffers;     // that live within one operation or exchange
  int64_t checkpoint;  // the copy that a save writes from; a GPU's is in host memory
  int64_t runtime;     // libraries

  [[nodiscard]] int64_t state() const { return weights + gradients + optimizer; }
  [[nodiscard]] int64_t peak() const {
    return state() + activations + buffers + checkpoint + runtime;
  }
};

Memory estimate_memory(const Config& config, const JobShape& job);

// Bytes sent in a step.
struct Traffic {
  int64_t tokens;
  int64_t gradients;
  int64_t weights;
  int64_t between_hosts;  // of all those

  [[nodiscard]] int64_t total() const { return tokens + gradients + weights; }
};

Traffic estimate_traffic(const Config& config, const JobShape& job);

}  // namespace conclave
