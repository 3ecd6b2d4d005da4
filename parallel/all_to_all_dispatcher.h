#pragma once

#include "core/kernels/rows.h"
#include "core/model/dispatcher.h"
#include "parallel/mesh.h"

namespace conclave {

// Sends each token once to every member of the expert group that holds one of its experts, and
// gets one partial sum back from each. For a group of one this is the local dispatcher.
std::unique_ptr<Dispatcher> make_dispatcher(const Mesh& mesh,
                                            std::shared_ptr<const RowsKernel> rows,
                                            at::Device device);

}  // namespace conclave
