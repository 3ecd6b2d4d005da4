#pragma once

#include "core/kernels/support/trace.h"
#include "core/util/json.h"
#include "launch/job/job.h"

namespace conclave {

using PhaseSeconds = std::array<double, phase_names.size()>;

// Collective. The mean over the ranks, and over the steps that the timeline has recorded.
PhaseSeconds mean_phase_seconds(const Job& job, const Timeline& timeline, int64_t steps);

// By name. What a step spends outside all phases is "other".
Json describe_phases(const PhaseSeconds& seconds);

}  // namespace conclave
