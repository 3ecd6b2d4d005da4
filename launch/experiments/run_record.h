#pragma once

// What runs have logged, read back for comparing them.

#include <optional>

#include "core/config.h"
#include "core/util/json.h"

namespace conclave {

using Curve = std::map<int64_t, double>;  // by step

struct RunRecord {
  Path folder;
  Config config;
  int64_t step = 0;  // the last that was logged
  Curve loss;
  Curve val_loss;
  Curve val_score;
  Curve lr;
  Curve grad_norm;
  Curve bits_per_byte;
  // By a validation set's or a task's name.
  std::map<std::string, Curve> set_losses;
  std::map<std::string, Curve> set_bits;
  std::map<std::string, Curve> accuracies;    // acc_norm
  std::map<std::string, Curve> scores;        // of generated answers
  std::map<std::string, Curve> of_objective;  // such as `reward`, by their fields' names
  // Answers to validation rows, and completions that were trained on: the first and the last.
  std::map<int64_t, Json> samples;
  std::map<int64_t, Json> completions;
  Curve tokens;                    // trained on so far
  Json changes;                    // as read_changes gives them
  bool awaits_validation = false;  // a signal cut that of the last step short
  bool has_stopped_early = false;  // by train.patience
  // These describe the last rank count that the run had.
  int64_t ranks = 1;
  bool is_oversubscribed = false;
  std::vector<double> speeds;  // tokens per second
  std::vector<Json> phases;
  std::vector<std::vector<int64_t>> expert_tokens;  // of the last step

  [[nodiscard]] double tokens_at(int64_t logged_step) const;  // or at the last one before it
  [[nodiscard]] double token_flops() const;
};

// The run may be going on: a last line that is not whole yet is left out.
RunRecord read_run(const Path& folder);

// Runs that differ only in their seed. There is at least one.
struct Variant {
  std::string label;
  std::vector<RunRecord> runs;
  // Speed per rank, over that of the same model and data on the fewest ranks. Never for a variant
  // whose ranks shared processors.
  std::optional<double> efficiency;

  [[nodiscard]] std::vector<double> final_values(Curve RunRecord::* curve) const;
  [[nodiscard]] std::vector<double> speeds() const;  // each run's median
};

void add_run(std::vector<Variant>& variants, const std::string& label, RunRecord run);
void find_efficiencies(std::vector<Variant>& variants);

double mean_of(const std::vector<double>& values);       // NaN if there are none
double deviation_of(const std::vector<double>& values);  // of a sample; NaN if there are not two
double median_of(std::vector<double> values);

constexpr int64_t sweep_version = 1;

// The points in a sweep folder's results.json, if there is one.
Json read_sweep_points(const Path& folder);

}  // namespace conclave
