#pragma once

#include "launch/config/settings.h"
#include "launch/data/datasets.h"
#include "launch/run/run_folder.h"
#include "launch/run/start.h"
#include "launch/run/validation.h"

namespace conclave {

// A training run's inputs, read and checked. No model has been allocated, and no run folder made.
struct RunSetup {
  Config config;
  std::vector<std::string> chosen_keys;  // whose defaults follow the start and the data
  Start start;
  BaseRecord base;  // as Start::base
  Sequences training;
  Validation validation;
  DataRecord data;
  std::optional<StoredModel> teacher;
  std::string teacher_digest;
  std::shared_ptr<const Judge> judge;  // GRPO's
  std::unique_ptr<RunFolder> folder;   // null but on the leader, where Run makes it if it is new

  // The settings and data that differ from those of the start's checkpoint, if it has one.
  [[nodiscard]] std::vector<Change> changes() const;

  // `config` with the context that the data really fills, for estimates of memory and time.
  [[nodiscard]] Config as_filled() const;

  // The manifest's fields that are the same in all checkpoints of the run.
  [[nodiscard]] Manifest manifest() const;
};

// Collective. `suffix` is added to the run folder's name.
RunSetup set_up_run(Job& job, const Path& config_file, const std::vector<std::string>& overrides,
                    const std::string& suffix = "");

// Collective. The configuration that a new run would have, with the shape of `train.init_from` or
// `train.branch_from`, and the vocabulary of its tokenizer. It needs no data, and takes that for
// plain text.
Config resolve_run_config(const Job& job, const Settings& settings);

struct PlannedRun {
  Config config;
  Config as_filled;  // as in RunSetup
};

// Collective. Likewise, but the defaults and the steps follow the data.
PlannedRun resolve_on_data(const Job& job, const Settings& settings);

}  // namespace conclave
