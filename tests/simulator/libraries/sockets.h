#pragma once

// The simulated network: a Unix socket between each two ranks of a communicator. MPI is no use
// here, since its calls must hold the lock of the MPI back end.

#include <atomic>
#include <span>
#include <string>
#include <vector>

namespace conclave::simulator {

// The peer must expect a message of the same label and size.
struct Message {
  int peer;
  std::string label;
  std::span<char> data;
};

class Sockets {
 public:
  // Both calls block, and give up with `false` once `stop` is set or a peer has gone.
  explicit Sockets(const std::atomic<bool>& stop) : stop_(stop) {}
  ~Sockets();
  Sockets(const Sockets&) = delete;
  Sockets& operator=(const Sockets&) = delete;

  [[nodiscard]] bool connect(const std::string& name, int rank, int ranks);

  // Messages between two ranks are matched in order. That holds for a rank and itself too.
  [[nodiscard]] bool exchange(const std::vector<Message>& sends,
                              const std::vector<Message>& receives);

 private:
  const std::atomic<bool>& stop_;
  int rank_ = 0;
  std::vector<int> sockets_;  // by peer, and last the other end of this rank's own
};

}  // namespace conclave::simulator
