#pragma once

// The conversations among a run's data, as sequences.

#include "core/config.h"
#include "core/data/examples/packed_examples.h"

namespace conclave {

// Refuses conversations of which over a twentieth are longer than the context. `name` says in
// messages where they are from.
void check_lengths(const Examples& examples, int64_t context, const std::string& name,
                   SettingsFrom from);

// Packs examples for a model. Logs how many are cut short or left out, and refuses ids that the
// model lacks.
std::shared_ptr<const PackedExamples> pack_examples(const Examples& examples,
                                                    const ModelConfig& model, Packing packing,
                                                    bool truncates, RowUse use,
                                                    const std::string& name);

// Refuses a set that gave no sequence.
void check_teaches(const PackedExamples& packed, const ModelConfig& model, const std::string& name);

}  // namespace conclave
