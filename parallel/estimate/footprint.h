#pragma once

// The memory of a rank, by arithmetic alone.

#include "parallel/estimate/rank_share.h"

namespace conclave {

// All in bytes.
struct Memory {
  int64_t weights;
  int64_t gradients;
  int64_t optimizer;
  int64_t copies;  // the spare slots for experts, with their gradients
  int64_t activations;
  int64_t buffers;     // temporaries of one operation or exchange, and gathered weights
  int64_t checkpoint;  // the copy that a save writes from, if there is room; a GPU's is on the host
  int64_t runtime;     // libraries
  int64_t teacher = 0;  // its weights and results, or the weights of a reference that is kept whole
  int64_t cache = 0;    // of generation, which is freed before the activations are made

  [[nodiscard]] int64_t state() const { return weights + gradients + optimizer; }
  [[nodiscard]] int64_t peak() const {
    return state() + copies + std::max(activations, cache) + buffers + checkpoint + runtime +
           teacher;
  }
};

// The size of a teacher's expert groups: the largest that stays within a host, or else the trained
// model's if that is larger, as long as every rank has an expert.
int64_t teacher_expert_group(const Config& teacher, const JobShape& job);

// Of the rank that needs most.
Memory estimate_memory(const Config& config, const JobShape& job, const Workload& workload);
inline Memory estimate_memory(const Config& config, const JobShape& job) {
  return estimate_memory(config, job, Workload(config, job.on_gpu));
}

}  // namespace conclave
