#pragma once

// Points that differ only in their length take the same steps until the shorter one's learning rate
// decays. So only the longest, the trunk, takes those steps, and the others branch from it.

#include <functional>
#include <map>

#include "core/config.h"
#include "core/util/files.h"

namespace conclave {

struct Branch {
  size_t trunk;
  int64_t step;  // the last that it shares with the trunk
};

struct ValidPoint {
  Config config;
  int64_t ranks;
};

// The branches among some points, all by their numbers. `steps_of` is asked for a point whose
// length depends on its data, and gives 0 if it cannot tell.
std::map<size_t, Branch> find_branches(const std::map<size_t, ValidPoint>& points,
                                       const std::function<int64_t(size_t)>& steps_of);

// The newest checkpoint of a trunk's run that is not past `step`. It is empty if there is none.
Path branch_point(const Path& trunk, int64_t step);

}  // namespace conclave
