#pragma once

#include <vector>

#include "core/util/files.h"

namespace conclave {

struct ChildResult {
  int status;  // the exit status, or 128 + the number of the signal that ended the child
  bool was_signalled;
};

// Runs `command` (mpirun) with its output in `log`. SIGINT, SIGTERM and SIGUSR1 to this process are
// forwarded as SIGUSR1, which makes the run save a checkpoint and stop, and set `was_signalled`.
// The child gets SIGTERM on a later SIGINT, or if this process dies.
ChildResult run_child(std::vector<std::string> command, const Path& log);

}  // namespace conclave
