#pragma once

#include "core/rewards/rewards.h"

namespace conclave {

// Starts the user's program, which reads a line of JSON for each completion, and answers with a
// line that has a number. `command` is split into words as by a shell, but no shell runs.
std::unique_ptr<Reward> start_reward_program(const std::string& command, double timeout);

}  // namespace conclave
