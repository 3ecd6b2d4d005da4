#pragma once

#include <deque>
#include <functional>
#include <mutex>
#include <string>
#include <thread>

#include "core/util/stopwatch.h"

namespace conclave {

// Watches, from a thread of its own, collectives that run on a device while the host goes on.
class Watchdog {
 public:
  enum class State : std::uint8_t { queued, running, finished };

  // `on_failure` is called at most once, on the watchdog's thread. `explain_stall` makes its
  // message from the name of a collective that is late.
  Watchdog(double timeout_seconds, std::function<std::string(const std::string&)> explain_stall,
           std::function<void(const std::string&)> on_failure);

  // Collectives must finish in the order given. `poll` may throw, which counts as a failure.
  // The deadline starts when it first says `running`: time spent behind other work is not counted.
  void watch(std::string name, std::function<State()> poll);

 private:
  struct Watched {
    std::string name;
    std::function<State()> poll;
    Stopwatch running_for;
  };

  void poll_oldest();

  double timeout_seconds_;
  std::function<std::string(const std::string&)> explain_stall_;
  std::mutex mutex_;
  std::deque<Watched> watched_;
  std::jthread thread_;  // last, so that it stops before the rest is destroyed
};

}  // namespace conclave
