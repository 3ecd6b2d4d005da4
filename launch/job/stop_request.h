#pragma once

#include "core/util/stopwatch.h"
#include "launch/commands/commands.h"
#include "launch/job/job.h"

namespace conclave {

// When the user wants the run to save and exit: at a step, after a time, or on a signal.
class StopRequest {
 public:
  // Collective. From here on SIGUSR1 asks for a pause.
  StopRequest(const Job& job, const TrainOptions& options);

  // So do SIGTERM and SIGINT, once there is a run to lose. A second SIGINT ends the process.
  static void catch_interrupts();

  [[nodiscard]] bool has_passed(int64_t step) const { return step_ && step >= *step_; }

  // Collective: one rank's clock or signal is enough for all.
  [[nodiscard]] bool is_due(int64_t step) const;
  [[nodiscard]] bool is_signalled() const;

 private:
  const Job& job_;
  std::optional<int64_t> step_;
  std::optional<double> seconds_;
  Stopwatch since_start_;
};

}  // namespace conclave
