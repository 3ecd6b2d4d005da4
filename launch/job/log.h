#pragma once

// Logs go to standard error. spdlog stays behind this header, because pip's PyTorch ships fmt
// headers that clash with it.

#include <string>

namespace conclave::log {

// Only rank 0 prints `info` and `warn`. Every rank prints `error` and `warn_from_any_rank`.
void start(bool is_leader);

void info(const std::string& message);
void warn(const std::string& message);
void warn_from_any_rank(const std::string& message);
void error(const std::string& message);

}  // namespace conclave::log
