#pragma once

#include "parallel/train/schedule.h"

namespace conclave {

// Adds the operations of GatheredUnits to a schedule. A unit is whole from just before its first
// use in a sweep to just after its last. With overlap, it is fetched while the one before computes.
std::vector<Action> with_gathering(const std::vector<Action>& schedule,
                                   const ScheduleOptions& options);

}  // namespace conclave
