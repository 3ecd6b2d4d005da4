#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/util/stopwatch.h"

namespace conclave {

class Job;

struct StopOptions {
  std::optional<int64_t> step;
  std::optional<std::string> time_limit;
};

// Decides when a run should stop before its end: at a step, after a time, or on a signal.
class StopRequest {
 public:
  // Collective. After construction, SIGUSR1 requests a stop.
  StopRequest(const Job& job, const StopOptions& options);

  // Makes SIGTERM and SIGINT request a stop too. Call it once there is progress to save. A second
  // SIGINT ends the process.
  static void catch_interrupts();

  // Whether `step` has reached --stop-at-step.
  [[nodiscard]] bool has_passed(int64_t step) const { return step_ && step >= *step_; }

  // Collective. True on all ranks if has_passed(step), or any rank is out of time or got a signal.
  // It logs why, and whether the run `saves` first.
  [[nodiscard]] bool is_due(int64_t step, bool saves) const;
  // Collective. Likewise, but whatever the step.
  [[nodiscard]] bool is_urgent(int64_t step, bool saves) const;
  // Collective. Whether any rank has received a stop signal.
  [[nodiscard]] bool is_signalled() const;

 private:
  const Job& job_;
  std::optional<int64_t> step_;
  std::optional<double> seconds_;
  Stopwatch since_start_;
};

}  // namespace conclave
