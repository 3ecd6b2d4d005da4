#pragma once

#include "parallel/comm/communicator.h"

namespace conclave {

struct CollectiveResult {
  std::string operation;
  bool passed;  // on this rank
};

// Collective. Tests each collective on inputs with a known result, of about `size` elements per
// rank. `conclave doctor` and the tests of both back ends use it.
std::vector<CollectiveResult> check_collectives(Communicator& group, at::Device device,
                                                int64_t size);

}  // namespace conclave
