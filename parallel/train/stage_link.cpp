#include "parallel/train/stage_link.h"

namespace conclave {

std::span<const int64_t> StageLink::counts(int direction, int64_t rows) {
  std::vector<int64_t>& by_rank = counts_.emplace_back(mesh_.pipeline->size());
  by_rank[mesh_.pipeline_ranks[mesh_.stage_index + direction]] = rows;
  return by_rank;
}

void StageLink::send(int direction, const Tensor& rows) {
  messages_.push_back({rows, counts(direction, rows.size(0)), rows.new_empty({0, rows.size(1)}),
                       counts(direction, 0)});
}

void StageLink::receive(int direction, const Tensor& rows) {
  messages_.push_back({rows.new_empty({0, rows.size(1)}), counts(direction, 0), rows,
                       counts(direction, rows.size(0))});
}

void StageLink::start_exchange() {
  in_flight_.push_back(mesh_.pipeline->all_to_all(std::exchange(messages_, {})));
  counts_.clear();
}

void StageLink::finish() {
  for (const Pending& exchange : std::exchange(in_flight_, {})) exchange->wait();
}

}  // namespace conclave
