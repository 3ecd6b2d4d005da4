#pragma once

#include "parallel/comm/communicator.h"
#include "parallel/experts/placement.h"

namespace conclave {

// Moves one layer's experts between ranks, from one placement to another, with an all-to-all.
class ExpertMove {
 public:
  ExpertMove(Communicator& expert_group, const Placement& before, const Placement& after);

  // Collective. `source` has one row per expert that this rank holds before the move, and `target`
  // one row per expert that it holds afterwards.
  void carry(const Tensor& source, const Tensor& target) const;

 private:
  // This rank's experts under the placement `own`, grouped by their owner under `other`.
  struct Rows {
    Rows(int ep_rank, const Placement& own, const Placement& other);

    std::vector<int64_t> local_numbers;
    std::vector<int64_t> counts;  // the number of those experts for each owner
  };

  Communicator& group_;
  Rows sent_;
  Rows received_;
};

}  // namespace conclave
