#pragma once

#include "launch/run/stored_model.h"

namespace conclave {

// Collective. Opens distill.teacher, or returns nothing for another objective. It gives `config`
// the teacher's shape, and the name that stands for exactly this model. A teacher that does not
// suit the student is refused. `tokenizer` is the student's, and may be null if that is not known.
std::optional<StoredModel> open_teacher(const Job& job, Config& config, const Tokenizer* tokenizer,
                                        HubFiles files);

// The teacher's model, with the student's batches, precision and parallelism.
Config config_of_teacher(const Config& student, const Config& teacher);

}  // namespace conclave
