#pragma once

#include <deque>

#include "parallel/comm/communicator.h"

namespace conclave {

// Tensors that go from one rank of a group to another, collected into one all-to-all. Those that
// one rank sends to another are matched, in order, with those that the other receives from it.
class Messages {
 public:
  explicit Messages(Communicator& group) : group_(group) {}

  // `rows` is contiguous, and `rank` is not this one.
  void send(int64_t rank, const Tensor& rows);
  void receive(int64_t rank, const Tensor& rows);

  // Collective, even for a rank that has nothing to send or receive. The list is then empty again.
  [[nodiscard]] Pending start();

 private:
  // For each rank of the group: `rows` for this one, and 0 for the others.
  std::span<const int64_t> counts(int64_t rank, int64_t rows);

  Communicator& group_;
  std::vector<AllToAll> messages_;
  std::deque<std::vector<int64_t>> counts_;  // what `messages_` points to
};

}  // namespace conclave
