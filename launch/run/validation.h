#pragma once

#include "launch/job/stop_request.h"
#include "parallel/train/trainer.h"

namespace conclave {

// Whether validation runs after this step.
bool is_validated(const TrainConfig& train, int64_t step);

// Warns if the run would spend longer on validation than on training.
void warn_of_long_validation(const Config& config, const Sequences& validation);

// Collective. Returns the mean validation loss, or nullopt if a stop signal interrupts it.
std::optional<double> validate(Trainer& trainer, const TrainConfig& train, const Sequences& data,
                               const StopRequest& stop);

}  // namespace conclave
