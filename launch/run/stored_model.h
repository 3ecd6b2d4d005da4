#pragma once

#include "core/formats/checkpoint.h"
#include "launch/commands/commands.h"
#include "launch/config/resolve.h"
#include "launch/job/job.h"

namespace conclave {

enum class Needed : std::uint8_t { weights, everything };

// Opens a checkpoint, and checks the share of its files that falls to this rank of the group.
std::shared_ptr<const Checkpoint> open_checked(const Communicator& group, const Path& folder,
                                               Needed needed);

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
  Origin origin;
  Config config;
  int64_t step = 0;
  SharedTokenizer tokenizer;
  // For `config`, or for a model that differs from it as `origin` allows.
  std::function<std::shared_ptr<const TensorSource>(const Config&)> weights;
};

StoredModel stored_model(const std::shared_ptr<const Checkpoint>& checkpoint, Origin origin);

// Collective. `path` is a run folder, one checkpoint or a Hugging Face folder.
StoredModel open_model(const Job& job, const Path& path);

// The same, set up to run here: the layout that trained the model no longer applies.
StoredModel open_model(const Job& job, const ModelOptions& options);

}  // namespace conclave
