#pragma once

#include "core/kernels/support/trace.h"
#include "core/util/json.h"
#include "launch/job/job.h"

namespace conclave {

using PhaseSeconds = std::array<double, phase_names.size()>;

// Collective. Each phase's seconds per step, averaged over the ranks and the `steps` recorded
// steps.
PhaseSeconds mean_phase_seconds(const Job& job, const Timeline& timeline, int64_t steps);

// The seconds by phase name. Time that a step spends outside all phases is named "other".
Json describe_phases(const PhaseSeconds& seconds);

}  // namespace conclave
