#pragma once

// The other models that an objective compares the trained one with.

#include "parallel/train/sharded_model.h"

namespace conclave {

// The sum of each document's log-probabilities, by its key.
using ReferenceTable = std::map<uint64_t, double>;

// A hash of each document's tokens and targets. Run folders store it, so it must not change.
std::vector<uint64_t> document_keys(const Documents& documents);

// All must outlive their use. The models have the trained one's stages and context groups.
struct Guides {
  const ShardedModel* teacher = nullptr;
  // The model that the run began as is one of these two, or else the trained one without adapters.
  const ShardedModel* reference = nullptr;
  const ReferenceTable* table = nullptr;
};

// Collective. Gives this rank's micro-batches their `teacher` and `reference`, where the objective
// needs them. `documents` are the batches' own, if they are ragged.
void consult_guides(const Guides& guides, const ShardedModel& model,
                    std::span<const Documents> documents, std::span<Batch> batches);

// Collective. As log_likelihoods, by the model that the run began as.
std::vector<double> reference_likelihoods(const Guides& guides, const ShardedModel& model,
                                          const Documents& documents,
                                          const std::function<bool(double share_done)>& goes_on);

}  // namespace conclave
