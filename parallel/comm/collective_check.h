#pragma once

#include "parallel/comm/communicator.h"

namespace conclave {

struct CollectiveResult {
  std::string operation;
  bool passed;  // on this rank
};

// Collective. Runs each collective on values whose result is known, with about `size` elements for
// each rank. `conclave doctor` and the tests of both back ends use it.
std::vector<CollectiveResult> check_collectives(Communicator& group, at::Device device,
                                                int64_t size);

}  // namespace conclave
