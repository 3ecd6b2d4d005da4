#pragma once

#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <string>
#include <thread>

namespace conclave {

// How long a failing rank waits before it exits. The launcher blames the first rank that ends, and
// this rank may only have lost its connection to a dead one, which should be reported first.
constexpr int abort_delay_seconds = 2;

// A timeout for a blocking call that cannot be interrupted. Unless it is destroyed within
// `seconds`, it prints `line` and exits the process with `status`. The launcher then ends the other
// ranks.
class Deadline {
 public:
  Deadline(double seconds, std::string line, int status = 1)
      : thread_([=, line = std::move(line)](const std::stop_token& stop) {
          constexpr double year = 3e7;  // a much longer timeout would overflow the clock
          std::mutex mutex;
          std::unique_lock lock(mutex);
          std::condition_variable_any().wait_for(
              lock, stop, std::chrono::duration<double>(std::min(seconds, year)),
              [] { return false; });
          if (stop.stop_requested()) return;
          std::fputs(line.c_str(), stderr);
          std::_Exit(status);
        }) {}

 private:
  std::jthread thread_;
};

}  // namespace conclave
