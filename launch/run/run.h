#pragma once

#include "launch/job/stop_request.h"
#include "launch/metrics/chrome_trace.h"
#include "launch/metrics/reporter.h"
#include "launch/run/best_step.h"
#include "launch/run/guide_models.h"
#include "launch/run/rollout_maker.h"
#include "launch/run/run_setup.h"
#include "parallel/state/checkpoint_writer.h"

namespace conclave {

// A training run on this job's ranks: its trainer, its folder and its checkpoints.
// commands/train.cpp has the loop that drives it. All methods that are not const are collective.
class Run {
 public:
  // Collective. Connects the ranks, builds the model, and loads what the run starts from. `stop`
  // must outlive it. An empty `trace_file` records no trace.
  Run(Job& job, RunSetup setup, const StopRequest& stop, const std::string& trace_file);

  // Whether it has taken its last step, or has been asked to stop.
  [[nodiscard]] bool is_over() const { return is_stopping_ || is_complete(); }
  // Whether it has taken its last step, or train.patience has run out.
  [[nodiscard]] bool is_complete() const;

  // Takes one training step, and measures it if it is to be logged. If a signal comes while it
  // samples, it saves the step before instead, and returns false.
  bool step();

  // What is due after that step.
  [[nodiscard]] bool should_validate() const;
  [[nodiscard]] bool should_log() const { return is_logged_; }
  [[nodiscard]] bool should_save() const;

  // Adds the validation's results to the step's line of metrics. A signal cuts it short.
  void validate();
  // Writes that line to the run folder and to the log.
  void log();
  // Fails if too many updates in a row were skipped. Moves experts if that is due, and advances a
  // save in progress.
  void end_step();
  // Returns once training may go on.
  void save();
  // Waits for the last checkpoint.
  void finish();

  [[nodiscard]] const Config& config() const { return config_; }
  [[nodiscard]] const Device& device() const { return *hardware_.device; }
  [[nodiscard]] const Trainer& trainer() const { return trainer_; }
  [[nodiscard]] int64_t last_step() const { return trainer_.progress().step; }
  [[nodiscard]] const BestStep& best() const {
    return config_.checkpoint.keep_best ? best_saved_ : best_;
  }
  [[nodiscard]] const Json& last_line() const { return line_; }

 private:
  void load_start();
  void prepare_checkpoints();
  void open_record();
  void recall_best();
  void mend_best_link() const;
  void log_early_stop() const;
  void validate_at_start();
  void take_validation(const Json& fields);
  [[nodiscard]] std::optional<Rollouts> roll_out();
  void save_last_step();  // unless that is saved already
  [[noreturn]] void save_and_rethrow(const AgreedError& error);
  void catch_up_on_validation();
  [[nodiscard]] std::optional<ValidationResult> validate_model();
  [[nodiscard]] Json take_step(bool is_timed, const Rollouts* rollouts);
  [[nodiscard]] bool is_asked_to_stop() const;
  [[nodiscard]] bool is_checkpoint_due() const;

  const Job& job_;
  const StopRequest& stop_;
  RunSetup setup_;
  const Config& config_;  // that of `setup_`
  std::optional<RolloutMaker> rollout_maker_;
  Hardware hardware_;
  ChromeTrace trace_;
  GuideModels guides_;
  Trainer trainer_;
  CheckpointWriter checkpoints_;
  std::optional<Reporter> reporter_;  // its clock starts after the loading
  Stopwatch since_save_;
  int64_t saved_step_ = 0;
  bool is_stopping_ = false;
  BestStep best_;
  BestStep best_saved_;  // among the steps that have a checkpoint
  Json at_start_;        // the validation before the first step, until that is logged

  // Of the last step.
  bool is_logged_ = false;
  bool is_best_ = false;  // and is to be kept as that
  bool is_checkpoint_due_ = false;
  int64_t skips_in_a_row_ = 0;
  Json line_ = Json::object();
  Json routing_;
};

}  // namespace conclave
