#pragma once

#include <CLI/CLI.hpp>

namespace conclave {

// What may stand in place of the last of `words`, which are a command line without the program's
// name. There is a line for each candidate, and the line "<files>" if a path may stand there too.
// The scripts in completions/ read this.
std::string complete(const CLI::App& app, const std::vector<std::string>& words);

}  // namespace conclave
