#pragma once

#include "parallel/estimate/rank_share.h"

// What copies of experts cost and gain, by arithmetic alone.

namespace conclave {

// The time that one copy takes in a step, in rows of an expert's work. It is 0 if the number of
// slots is set by hand, so that they are used wherever they even out the load.
double cost_of_a_copy(const Config& config, const JobShape& job, const Workload& workload);

// The slots of each rank and layer, if memory allows: parallel.spare_experts, or for `auto` none
// where even the most skewed routing could not repay them.
int64_t wanted_slots(const Config& config, const JobShape& job, const Workload& workload);

Lending estimate_lending(const Config& config, const JobShape& job, const Workload& workload);

}  // namespace conclave
