#pragma once

// Logs go to standard error. spdlog stays behind this header, because pip's PyTorch ships fmt
// headers that clash with it.

#include <chrono>
#include <string>

namespace conclave::log {

// Only rank 0 prints `info` and `warn`. Every rank prints `error` and `warn_from_any_rank`.
void start(bool is_leader);

// A message that comes within this time waits for its end.
void hold_back(std::chrono::milliseconds time);

void info(const std::string& message);
void warn(const std::string& message);
void warn_from_any_rank(const std::string& message);
void error(const std::string& message);

}  // namespace conclave::log
