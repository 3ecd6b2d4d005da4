#pragma once

#include "launch/datasets.h"
#include "launch/stored_model.h"

namespace conclave {

// A training run's inputs, read and checked. Nothing has been allocated or written yet.
struct RunSetup {
  Config config;
  Sequences training;
  std::optional<Sequences> validation;
  std::shared_ptr<const TensorSource> initial_weights;  // unless there is a checkpoint to resume
};

// Collective.
RunSetup set_up_run(const Job& job, const Path& config_file,
                    const std::vector<std::string>& overrides);

}  // namespace conclave
