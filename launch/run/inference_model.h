#pragma once

#include "launch/job/job.h"
#include "parallel/train/sharded_model.h"

namespace conclave {

// A model with its weights loaded, on the job's devices: for `eval`, `generate` and
// conclave::Model.
struct InferenceModel {
  // Collective.
  InferenceModel(Job& job, const Config& config, const TensorSource& weights)
      : hardware(job.connect(config)),
        model(config, hardware.runtime(config), ShardedModel::Use::inference) {
    job.run_on_all_ranks([&] { model.parameters().load(weights); });
  }

  Hardware hardware;
  ShardedModel model;
};

}  // namespace conclave
