#pragma once

#include <deque>

#include "parallel/topology/mesh.h"

namespace conclave {

// Carries tensors between a pipeline's stages. Those that one stage sends to another in an exchange
// are matched, in order, with those that the other receives from it.
class StageLink {
 public:
  explicit StageLink(const Mesh& mesh) : mesh_(mesh) {}

  // These add to the next exchange. `direction` is 1 for the next stage, and -1 for the one before.
  void send(int direction, const Tensor& rows);
  void receive(int direction, const Tensor& rows);

  // Collective over the pipeline, even for a stage that has nothing to send or receive.
  void start_exchange();
  // Waits for every exchange that has started.
  void finish();

 private:
  // For each rank of the pipeline: `rows` for the neighbour, and 0 for the others.
  std::span<const int64_t> counts(int direction, int64_t rows);

  const Mesh& mesh_;
  std::vector<AllToAll> messages_;
  std::deque<std::vector<int64_t>> counts_;  // what `messages_` points to
  std::vector<Pending> in_flight_;
};

}  // namespace conclave
