#include "parallel/comm/messages.h"

namespace conclave {

std::span<const int64_t> Messages::counts(int64_t rank, int64_t rows) {
  std::vector<int64_t>& by_rank = counts_.emplace_back(group_.size());
  by_rank[rank] = rows;
  return by_rank;
}

void Messages::send(int64_t rank, const Tensor& rows) {
  if (rows.numel() == 0) return;
  messages_.push_back({rows, counts(rank, rows.size(0)), rows.narrow(0, 0, 0), counts(rank, 0)});
}

void Messages::receive(int64_t rank, const Tensor& rows) {
  if (rows.numel() == 0) return;
  messages_.push_back({rows.narrow(0, 0, 0), counts(rank, 0), rows, counts(rank, rows.size(0))});
}

Pending Messages::start() {
  Pending pending = group_.all_to_all(std::exchange(messages_, {}));
  counts_.clear();
  return pending;
}

}  // namespace conclave
