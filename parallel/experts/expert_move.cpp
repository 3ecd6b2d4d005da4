#include "parallel/experts/expert_move.h"

#include <ATen/ops/tensor.h>

#include <numeric>

namespace conclave {

ExpertMove::Rows::Rows(int ep_rank, const Placement& own, const Placement& other)
    : counts(own.ep_size()) {
  const std::vector<int64_t> experts = own.experts_of(ep_rank);
  local_numbers.resize(experts.size());
  std::iota(local_numbers.begin(), local_numbers.end(), 0);
  std::ranges::stable_sort(local_numbers, {},
                           [&](int64_t i) { return other.owners()[experts[i]]; });
  for (const int64_t expert : experts) ++counts[other.owners()[expert]];
}

ExpertMove::ExpertMove(Communicator& expert_group, const Placement& before, const Placement& after)
    : group_(expert_group),
      sent_(group_.rank(), before, after),
      received_(group_.rank(), after, before) {}

void ExpertMove::carry(const Tensor& source, const Tensor& target) const {
  const auto order = [&](const Rows& rows) {
    return at::tensor(rows.local_numbers, at::kLong).to(source.device());
  };
  const Tensor arrived = target.new_empty(target.sizes());
  group_
      .all_to_all({{source.index_select(0, order(sent_)), sent_.counts, arrived, received_.counts}})
      ->wait();
  target.index_copy_(0, order(received_), arrived);
}

}  // namespace conclave
