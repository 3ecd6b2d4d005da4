#pragma once

// The simulated machine, as the environment describes it. docs/gpu.md lists the variables.

#include <string_view>
#include <vector>

#include "core/util/text.h"

namespace conclave::simulator {

constexpr int64_t gpu_bytes = int64_t{80} << 30;

// The host's own numbers for the GPUs that this process sees.
std::vector<int> visible_gpus();

// Such as 80 or 90.
int sm_version();

// Whether CONCLAVE_SIMULATED_FAULTS names this part of the machine as broken.
bool is_broken(std::string_view part);

// Empty if it is not set.
std::string variable(const char* name);

[[noreturn]] void end_with_violation(const std::string& message);

// The program has done what a GPU forbids. This ends the process with status 70, since a fallback
// would swallow an exception.
template <class... Parts>
[[noreturn]] void violation(const Parts&... parts) {
  end_with_violation(concat(parts...));
}

}  // namespace conclave::simulator
