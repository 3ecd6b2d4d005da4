#pragma once

#include "core/util/json.h"
#include "launch/experiments/sweep_branches.h"
#include "launch/experiments/sweep_file.h"
#include "launch/job/job.h"

namespace conclave {

// What `train` gets for a point, given its entry in the results.
std::vector<std::string> overrides_of(const Sweep& sweep, const Json& point);

// Trains the pending points, as many at a time as there are slots. A branch waits for its trunk. It
// writes the results after each point, and returns the last.
Json train_points(Job& job, const Sweep& sweep, Json points,
                  const std::map<size_t, ValidPoint>& valid,
                  const std::map<size_t, Branch>& branches);

}  // namespace conclave
