#pragma once

#include "parallel/state/parameter_store.h"

namespace conclave {

// Collective, with a communicator for host tensors. For each parameter, the norm of the difference
// between one kind of state in the job and in `reference`, over the norm of the reference. That
// holds the whole model on rank 0, and is null on the others. Anything not finite gives NaN.
std::vector<double> compare_shards(Communicator& world, const Catalogue& catalogue,
                                   Tensor AdamWShard::* state, const ShardedOptimizer& job,
                                   const ShardedOptimizer* reference);

}  // namespace conclave
