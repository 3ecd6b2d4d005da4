#pragma once

#include <cmath>

#include "parallel/estimate/workload.h"
#include "parallel/train/schedule.h"

namespace conclave {

// The layout and hardware of a job, real or planned.
struct JobShape {
  int64_t ranks = 1;
  int64_t expert_group = 1;
  int64_t stages = 1;
  int64_t ranks_per_host = 1;
  bool bf16 = false;
  bool on_gpu = false;
  int64_t bytes_per_rank = 0;  // its share of its device's memory; 0 if that is unknown

  [[nodiscard]] int64_t element_bytes() const { return bf16 ? 2 : 4; }
  // The sizes of the Mesh's groups of these names.
  [[nodiscard]] int64_t data_parallel() const { return ranks / stages; }
  [[nodiscard]] int64_t dense_replicas() const { return ranks / stages; }
  [[nodiscard]] int64_t expert_replicas() const { return dense_replicas() / expert_group; }
};

// What the busiest rank of one stage holds, and does in one step. Routing is taken to be even.
struct RankShare {
  ScheduleOptions schedule;
  double expert_share;  // of each layer's experts
  // The parameters that it computes with, and those of them that are not frozen. Both leave out
  // `tied`, the embeddings that it shares with another stage.
  Tally held_bytes;
  Tally trained;
  UnitLoad tied;
  Tally optimized;    // those whose optimizer state it holds
  UpdateLoad update;  // for those
  Flops flops;        // for one token
  double moe_layers = 0;
  double micro_batch_tokens;
  double tokens;
  double served_tokens;  // the rows that its experts run on, divided by top_k

  [[nodiscard]] double layers() const {
    return static_cast<double>(schedule.part.end_layer - schedule.part.first_layer);
  }
  [[nodiscard]] double rounds() const { return static_cast<double>(schedule.micro_batches); }
};

std::vector<RankShare> shares_by_stage(const Config& config, const JobShape& job,
                                       const Workload& workload);

// The mean number of ranks or hosts that a token is sent to, if `destinations` of them hold equal
// shares of the experts.
double destinations_reached(const MoeConfig& moe, int64_t destinations);

inline int64_t gradient_bytes(const Config& config) { return config.parallel.reproducible ? 8 : 4; }

// The cap keeps the totals of an absurdly large model within int64.
inline int64_t whole_bytes(double count) { return std::llround(std::min(count, 1e18)); }

}  // namespace conclave
