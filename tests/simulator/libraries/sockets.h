#pragma once

// The simulated network: a Unix socket between every pair of ranks of a communicator. It cannot use
// MPI, because MPI calls must hold the MPI back end's lock.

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
  // `connect` and `exchange` block. They return false once `stop` is set or a peer has gone.
  explicit Sockets(const std::atomic<bool>& stop) : stop_(stop) {}
  ~Sockets();
  Sockets(const Sockets&) = delete;
  Sockets& operator=(const Sockets&) = delete;

  [[nodiscard]] bool connect(const std::string& name, int rank, int ranks);

  // Messages between two ranks are matched in order, including those from a rank to itself.
  [[nodiscard]] bool exchange(const std::vector<Message>& sends,
                              const std::vector<Message>& receives);

 private:
  const std::atomic<bool>& stop_;
  int rank_ = 0;
  std::vector<int> sockets_;  // one per peer, then the receiving end of this rank's loopback pair
};

}  // namespace conclave::simulator
