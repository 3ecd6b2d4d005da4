#pragma once

#include "parallel/comm/communicator.h"
#include "parallel/experts/placement.h"

namespace conclave {

// Takes one layer's experts from one placement to another.
class ExpertMove {
 public:
  ExpertMove(Communicator& expert_group, const Placement& before, const Placement& after);

  // Collective. Each tensor has a row for each of this rank's experts: before, and after.
  void carry(const Tensor& source, const Tensor& target) const;

 private:
  // This rank's experts under one placement, grouped by their owner under the other.
  struct Rows {
    Rows(int ep_rank, const Placement& own, const Placement& other);

    std::vector<int64_t> local_numbers;
    std::vector<int64_t> counts;  // by rank
  };

  Communicator& group_;
  Rows sent_;
  Rows received_;
};

}  // namespace conclave
