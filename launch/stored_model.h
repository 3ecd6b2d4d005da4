#pragma once

#include "core/formats/checkpoint.h"
#include "launch/commands/commands.h"
#include "launch/job.h"

namespace conclave {

enum class Needed : std::uint8_t { weights, everything };

struct CheckpointSearch {
  std::shared_ptr<const Checkpoint> found;  // null if none is whole
  std::vector<Path> damaged;                // those passed over on the way, each with a warning
};

// Collective: the ranks share out the checksums, and all come to the same choice.
CheckpointSearch newest_whole_checkpoint(const Job& job, const Path& run, Needed needed);

Config config_of(const Checkpoint& checkpoint);

// What a MODEL argument names.
struct StoredModel {
  Path path;
  Config config;
  int64_t step = 0;
  std::shared_ptr<const TensorSource> weights;
};

// Collective. `path` is a run folder or one checkpoint.
StoredModel open_model(const Job& job, const Path& path);

// The same, set up to run here: the layout that trained the model no longer applies.
StoredModel open_model(const Job& job, const ModelOptions& options);

}  // namespace conclave
