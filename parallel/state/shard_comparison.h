#pragma once

#include "parallel/state/parameter_store.h"

namespace conclave {

enum class Compared : std::uint8_t {
  gradients,
  stored_state,  // the master weights and each tensor of optimizer state; the worst one counts
};

// Collective, on a communicator for host tensors. Returns |job - reference| / |reference| for each
// parameter, or NaN if either holds anything that is not finite. `reference` holds the whole model
// on rank 0, and is null on the other ranks.
std::vector<double> compare_shards(Communicator& world, const Catalogue& catalogue,
                                   Compared compared, const ParameterStore& job,
                                   const ParameterStore* reference);

}  // namespace conclave
