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
  int64_t context = 1;
  int64_t spare_experts = 0;
  int64_t ranks_per_host = 1;
  bool bf16 = false;
  bool on_gpu = false;
  int64_t bytes_per_rank = 0;  // its share of its device's memory; 0 if that is unknown

  [[nodiscard]] int64_t element_bytes() const { return bf16 ? 2 : 4; }
  // The sizes of the Mesh's groups of these names.
  [[nodiscard]] int64_t data_parallel() const { return ranks / stages / context; }
  [[nodiscard]] int64_t dense_replicas() const { return ranks / stages; }
  [[nodiscard]] int64_t expert_replicas() const { return dense_replicas() / expert_group; }
};

// What copies of experts make of the workload's measured loads, or of nearly even ones.
struct Lending {
  double imbalance = 1;  // the busiest rank's rows over the mean, as a mean over the layers
  double worst_imbalance = 1;
  double copies = 0;  // that a rank holds in a layer, on average
};

// What the busiest rank of one stage holds, and does in one step.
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
  double exchanged = 0;  // the elements of a token that its mixers' passes trade for heads
  double micro_batch_tokens;
  double tokens;
  double served_tokens;  // the rows that its experts run on under even routing, divided by top_k
  Lending lending{};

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

// The attention heads of a context group's busiest rank, over the mean.
inline double head_imbalance(const Config& config, const JobShape& job) {
  const ModelConfig& model = config.model;
  const int64_t units = config.parallel.reproducible ? model.num_kv_heads : model.num_heads;
  return static_cast<double>(round_up(units, job.context)) / static_cast<double>(units);
}

inline int64_t gradient_bytes(const Config& config) { return config.parallel.reproducible ? 8 : 4; }

// The cap keeps the totals of an absurdly large model within int64.
inline int64_t whole_bytes(double count) { return std::llround(std::min(count, 1e18)); }

}  // namespace conclave
