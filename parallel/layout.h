#pragma once

// The arithmetic of who holds and does what. Nothing here communicates.

#include <cstdint>
#include <vector>

namespace conclave {

// Ranks in an expert group. A request of 0 picks the largest size that divides the rank count,
// stays within a host and leaves no rank without an expert.
int choose_expert_group_size(int64_t requested, int ranks, int ranks_per_host, int64_t experts);

// Which member of an expert group holds each expert.
class Placement {
 public:
  // Consecutive experts, in shares that differ by at most one.
  Placement(int64_t experts, int members);

  [[nodiscard]] const std::vector<int32_t>& owners() const { return owners_; }
  [[nodiscard]] std::vector<int64_t> experts_of(int member) const;

  // Each expert's index among those of its owner.
  [[nodiscard]] std::vector<int32_t> local_numbers() const;

 private:
  std::vector<int32_t> owners_;
};

struct MicroBatch {
  int64_t first;  // sequence, counted from the start of the batch
  int64_t size;   // zero in a round where this rank only serves its experts
};

// One rank's micro-batches, by round. The cuts do not depend on the rank count.
std::vector<MicroBatch> share_of_batch(int64_t batch_size, int64_t micro_batch_size, int rank,
                                       int ranks);

// Threads for rank `index` of a host, given the CPUs that each rank there may run on.
// A CPU counts for a rank in proportion to how few others share it.
int threads_for(const std::vector<std::vector<int>>& cpus_by_rank, int index);

}  // namespace conclave
