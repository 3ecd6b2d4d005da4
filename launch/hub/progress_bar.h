#pragma once

#include <cstdint>
#include <string>

#include "core/util/stopwatch.h"

namespace conclave {

// A download's progress on standard error: redrawn in place on a terminal, and otherwise a line
// every ten seconds. A download that ends quickly shows nothing.
class ProgressBar {
 public:
  // `done` of the `total` bytes are there already, and do not count towards the speed.
  ProgressBar(std::string label, int64_t done, int64_t total);
  ~ProgressBar() { end_line(); }
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  void show(int64_t done);

  // Frees the terminal's line for another message.
  void end_line();

 private:
  [[nodiscard]] std::string line(int64_t done) const;

  std::string label_;
  int64_t done_at_start_;
  int64_t total_;
  bool is_terminal_;
  double next_seconds_;
  bool has_shown_ = false;
  bool is_mid_line_ = false;
  Stopwatch since_start_;
};

}  // namespace conclave
