#pragma once

#include "core/kernels/ops/rows.h"
#include "core/model/layers/dispatcher.h"
#include "parallel/topology/mesh.h"

namespace conclave {

// Sends each token once to every rank of the expert group that holds one of its experts, and
// gets one partial sum back from each. Where several ranks share a host, the token crosses to
// that host once, and is passed on there. For a group of one this is the local dispatcher.
// If `reproducible`, nothing is relayed, and each expert's result comes back on its own, to be
// added in top-k order.
SharedDispatcher make_dispatcher(const Mesh& mesh, const Placement& placement,
                                 const std::shared_ptr<const RowsKernel>& rows, at::Device device,
                                 bool reproducible);

}  // namespace conclave
