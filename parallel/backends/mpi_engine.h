#pragma once

// The progress engine of the MPI back end. MPI only makes progress during MPI calls, so a
// background thread keeps polling it while the rank computes.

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

// One point-to-point send or receive. `peer` is a rank within the group.
struct Transfer {
  int peer;
  Tensor data;  // on the host
};

// Sends and receives that are posted together. `then` runs once all have completed, on either the
// caller's thread or the progress thread.
struct Round {
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  std::function<void()> then;
};

// A collective, as rounds of point-to-point messages that run one after another.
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

  // Starts a collective. `on_arrival` runs in the result's `wait`, after the last round.
  [[nodiscard]] Pending start(Collective collective, std::function<void()> on_arrival);

  // Every MPI call must hold this lock.
  [[nodiscard]] std::unique_lock<std::mutex> lock() { return std::unique_lock(mutex_); }

  void note_step(int64_t step) { step_ = step; }

  // Pings every rank and returns a timeout message. It names the ranks that do not answer, or
  // `awaited` if all do.
  [[nodiscard]] std::string explain_stall(const std::string& operation, double timeout_seconds,
                                          const std::set<int>& awaited);

 private:
  class Exchange;
  class Handle;

  void wait_for(const Exchange& exchange);
  void advance();
  void progress_loop(const std::stop_token& stop);
  [[nodiscard]] std::set<int> unresponsive_ranks();

  MPI_Comm ping_comm_{};
  std::vector<std::string> hosts_;  // by rank
  bool is_oversubscribed_ = false;  // this host has more ranks than cores
  std::atomic<int64_t> step_ = 0;
  std::mutex calling_the_roll_;

  std::mutex mutex_;
  std::condition_variable_any has_work_;
  std::list<std::shared_ptr<Exchange>> active_;
  int64_t completed_messages_ = 0;
  std::exception_ptr error_;  // an exception caught by the progress thread
  std::jthread thread_;       // last, so that it stops before the rest is destroyed
};

}  // namespace conclave
