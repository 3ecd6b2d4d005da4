#pragma once

#include <deque>
#include <functional>
#include <mutex>
#include <string>
#include <thread>

#include "core/util/stopwatch.h"

namespace conclave {

// A background thread that detects timeouts and errors in collectives that run asynchronously on a
// device.
class Watchdog {
 public:
  enum class State : std::uint8_t { queued, running, finished };

  // `on_failure` is called at most once, on the watchdog's thread. For a timeout, its message comes
  // from `explain_stall`, which is passed the collective's name.
  Watchdog(double timeout_seconds, std::function<std::string(const std::string&)> explain_stall,
           std::function<void(const std::string&)> on_failure);

  // Collectives must finish in the order of these calls. `poll` may throw, which counts as a
  // failure. The timeout starts when `poll` first returns `running`, so time in the queue is not
  // counted.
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
