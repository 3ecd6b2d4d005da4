#pragma once

// The conversations among a run's data, as sequences.

#include "core/config.h"
#include "core/data/examples/packed_examples.h"

namespace conclave {

// Splits off the files that hold conversations. It warns of a file that may be meant as either
// kind.
std::vector<Path> take_conversations(std::vector<Path>& documents, const std::string& key);

// Packs examples for a model. `name` says in messages where they are from. Logs how many are cut
// short or left out, and refuses a set that has nothing to learn or ids that the model lacks.
std::shared_ptr<const PackedExamples> pack_examples(const Examples& examples,
                                                    const ModelConfig& model, Packing packing,
                                                    const std::string& name);

}  // namespace conclave
