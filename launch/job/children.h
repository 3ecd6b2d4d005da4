#pragma once

#include <array>
#include <vector>

#include "core/util/files.h"

namespace conclave {

constexpr int64_t most_slots = 1024;

// Runs commands (mpirun) side by side, each in a numbered slot. While it exists, SIGINT, SIGTERM,
// SIGHUP and SIGUSR1 to this process are forwarded as SIGUSR1, which makes a run save a checkpoint
// and stop. The children get that signal too if this process dies. They get SIGTERM on a later
// SIGINT, or on SIGQUIT. Only one may exist at a time.
class Children {
 public:
  struct Ended {
    int64_t slot;
    int status;  // the exit status, or 128 + the number of the signal that ended the child
  };

  Children();
  Children(const Children&) = delete;
  Children& operator=(const Children&) = delete;
  ~Children();

  // Without a log, the child writes to this process's streams.
  static void start(int64_t slot, std::vector<std::string> command, const Path& log = {});
  // At least one must be running.
  [[nodiscard]] static Ended wait_for_one();
  [[nodiscard]] static bool was_signalled() { return last_signal() != 0; }
  [[nodiscard]] static int last_signal();

 private:
  std::array<void (*)(int), 5> earlier_handlers_{};
};

}  // namespace conclave
