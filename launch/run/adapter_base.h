#pragma once

// A LoRA checkpoint holds only its adapters, and names the model that they change.

#include "launch/run/stored_model.h"

namespace conclave {

// Collective. What a checkpoint records of its base. It reads all of a published model's weights.
BaseRecord record_of(const Job& job, const StoredModel& base);

// Collective. Opens the base of a LoRA model, so that its weights are whole. A base that is missing
// or has changed is refused. `moved` is where the base is now, or empty for where the checkpoint
// says; `option` names the way to give that. Any other model is returned as it is.
StoredModel with_base(const Job& job, StoredModel model, const std::string& moved,
                      const char* option);

// If the base is a checkpoint, this marks it as one that `run` rests on, which is never pruned.
void protect_base(const BaseRecord& base, const std::string& run);

// The model with its adapters added into its weights, or as it is if it has none.
StoredModel with_adapters_merged(StoredModel model);

// Collective. Opens the model that a run began with, as that run did. If it is gone or has changed,
// the error starts with `need`.
StoredModel open_base(const Job& job, const BaseRecord& base, const std::string& need);

}  // namespace conclave
