#pragma once

#include "core/data/tokens/sequences.h"
#include "core/util/json.h"
#include "core/util/stopwatch.h"
#include "launch/job/job.h"
#include "parallel/train/trainer.h"

namespace conclave {

// The opening lines: model, data, layout and device.
void log_summary(const Config& config, const Job& job, const Hardware& hardware,
                 const ShardedModel& model, const Sequences& training, int64_t validation_tokens);

// Collective. Refuses a model whose weights alone exceed a device's memory, with the swap of a CPU.
void check_fits(const Config& config, const Job& job, const Hardware& hardware);

void warn_if_too_large(const Config& config, const Hardware& hardware);

// Logs the validation before a run's first step.
void log_start(const Json& fields);

// Turns a step's metrics into a line for metrics.jsonl and a progress line.
class Reporter {
 public:
  Reporter(const Config& config, const Hardware& hardware, const Progress& start);

  // Reads the trainer's metrics. The speed is that of the steps since the last report.
  [[nodiscard]] Json measure(const Trainer& trainer);

  // Logs the line, and restarts the clock, so that validation does not count as training.
  void announce(const Json& line);

 private:
  const Hardware& hardware_;
  std::vector<int64_t> moe_layers_;
  double token_flops_;
  double peak_flops_;  // of all ranks together; 0 if it is not known
  bool has_capacity_;
  int64_t total_steps_;
  int64_t row_tokens_;  // the most that one of train.batch_size stands for
  Progress reported_;
  int64_t reported_skips_ = 0;
  bool has_collapsed_ = false;  // at the last report
  Stopwatch since_report_;
};

}  // namespace conclave
