#pragma once

#include <vector>

#include "core/util/files.h"

namespace conclave {

// Runs a command with all that it prints in `log`, and returns its exit status as a shell would.
// It gets SIGTERM if this process dies.
int run_child(std::vector<std::string> command, const Path& log);

}  // namespace conclave
