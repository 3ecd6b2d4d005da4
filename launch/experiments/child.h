#pragma once

#include <vector>

#include "core/util/files.h"

namespace conclave {

struct ChildResult {
  int status;  // as a shell would give it
  bool was_signalled;
};

// Runs mpirun with all that it prints in `log`. SIGINT, SIGTERM and SIGUSR1 to this process reach
// it as SIGUSR1, which makes the run save. It gets SIGTERM on a later SIGINT, or if this one dies.
ChildResult run_child(std::vector<std::string> command, const Path& log);

}  // namespace conclave
