#pragma once

// Moves messages for the MPI back end. MPI only makes progress while it is being called, so a
// thread keeps calling it while the rank computes.

#include <mpi.h>

#include <atomic>
#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <set>
#include <thread>

#include "parallel/backends/mpi.h"

namespace conclave {

void check_mpi(int status, const char* call);

struct MpiGroup {
  MPI_Comm comm;
  std::vector<int> world_ranks;
  LinkLimits limits;
};

struct Transfer {
  int peer;
  Tensor data;  // on the host
};

// Messages that travel together, and what to do, on either thread, once they have all arrived.
struct Round {
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  std::function<void()> then;
};

struct Collective {
  const char* name;
  std::shared_ptr<const MpiGroup> group;
  int tag;
  std::vector<Round> rounds;
};

class MpiEngine {
 public:
  // Collective, and blocks without a deadline. MPI must have been started.
  MpiEngine();

  [[nodiscard]] size_t ranks() const { return hosts_.size(); }

  // `on_arrival` is called by `wait`.
  [[nodiscard]] Pending start(Collective collective, std::function<void()> on_arrival);

  // Hold this to call MPI.
  [[nodiscard]] std::unique_lock<std::mutex> lock() { return std::unique_lock(mutex_); }

  void note_step(int64_t step) { step_ = step; }

  // Calls the roll. The message names the ranks that do not answer, or else `awaited`.
  [[nodiscard]] std::string explain_stall(const std::string& operation, double timeout_seconds,
                                          const std::set<int>& awaited);

 private:
  class Exchange;
  class Handle;

  void wait_for(const Exchange& exchange);
  void advance();
  void serve(const std::stop_token& stop);
  [[nodiscard]] std::set<int> silent_ranks();

  MPI_Comm roll_{};
  std::vector<std::string> hosts_;  // by rank
  std::atomic<int64_t> step_ = 0;
  std::mutex calling_the_roll_;

  std::mutex mutex_;
  std::condition_variable_any has_work_;
  std::list<std::shared_ptr<Exchange>> active_;
  int64_t completed_messages_ = 0;
  std::exception_ptr error_;  // that the thread has met
  std::jthread thread_;       // last, so that it stops before the rest is destroyed
};

}  // namespace conclave
