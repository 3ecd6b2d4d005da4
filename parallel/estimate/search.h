#pragma once

// The search over layouts that `plan` prints, and that `auto` settings follow.

#include "parallel/estimate/footprint.h"
#include "parallel/estimate/step_time.h"
#include "parallel/estimate/traffic.h"

namespace conclave {

// The settings that a search chooses. Only the micro-batch changes what a run computes.
struct Knobs {
  int64_t expert;
  int64_t pipeline;
  bool shard_weights;
  bool recompute;
  bool overlap;
  int64_t micro_batch_size;
  int64_t context = 1;

  static Knobs of(const Config& config);
  void apply_to(Config& config) const;
  bool operator==(const Knobs&) const = default;
};

struct Candidate {
  Knobs knobs;
  JobShape shape;
  Memory memory;
  Traffic traffic;  // of the rank that sends most
  StepTime time;
  Lending lending{};

  [[nodiscard]] bool fits() const {
    return shape.bytes_per_rank == 0 || memory.peak() <= shape.bytes_per_rank;
  }
};

// What a search may change, besides the sizes that the configuration leaves to `auto`.
struct Freedom {
  bool shard_weights = false;
  bool recompute = false;
  bool overlap = false;
  int64_t largest_micro_batch = 0;  // powers of two up to this are tried too
};

class LayoutSearch {
 public:
  // Of `hardware`, the layout is ignored. `expert_loads` is as in Workload.
  LayoutSearch(const Config& config, const JobShape& hardware, const Rates& rates,
               std::vector<std::vector<int64_t>> expert_loads = {})
      : config_(config), hardware_(hardware), rates_(rates), workload_(config, hardware.on_gpu) {
    workload_.expert_loads = std::move(expert_loads);
  }

  [[nodiscard]] Candidate examine(const Knobs& knobs) const;

  // The layouts that fit, the fastest first.
  [[nodiscard]] std::vector<Candidate> fitting(const Freedom& freedom) const;

  // The micro-batch that is fastest with the other knobs, which is the largest unless smaller ones
  // keep stages or links busy. Every rank gets one, and a tenth of the memory stays free.
  [[nodiscard]] int64_t best_micro_batch(Knobs knobs) const;

  // Whether any fits. It is much quicker than `fitting`.
  [[nodiscard]] bool has_any(const Freedom& freedom) const;

 private:
  [[nodiscard]] std::vector<Knobs> grid(const Freedom& freedom) const;
  [[nodiscard]] std::pair<Config, JobShape> set_to(const Knobs& knobs) const;

  Config config_;
  JobShape hardware_;
  Rates rates_;
  Workload workload_;
};

// Whether train.micro_batch_size follows the GPU. In reproducible mode it cannot, since it decides
// bits.
bool fills_gpu(const Config& config, const JobShape& shape);

struct LayoutChoice {
  int64_t micro_batch_size;
  std::vector<std::string> reasons;  // for what was left to auto
};

// Sets the layout of `shape`. One stage, with the group of
// choose_expert_group, is kept if it fits. If not, the search decides. `hosts` holds each rank's
// host index.
LayoutChoice choose_layout(Config config, const std::vector<int>& hosts, JobShape& shape);

}  // namespace conclave
