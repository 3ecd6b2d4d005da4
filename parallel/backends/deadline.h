#pragma once

#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <string>
#include <thread>

namespace conclave {

// The launcher blames the first rank that it sees end. A failing rank may only have lost its
// connection to a dead one, so it waits this long, and lets that death be reported first.
constexpr int abort_delay_seconds = 2;

// For a call that blocks and cannot be interrupted: unless this is destroyed in time, it prints the
// line, if there is one, and ends the process. The launcher then ends the others.
class Deadline {
 public:
  Deadline(double seconds, std::string line, int status = 1)
      : thread_([=, line = std::move(line)](const std::stop_token& stop) {
          constexpr double year = 3e7;  // the clock would overflow on far more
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
