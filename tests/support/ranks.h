#pragma once

#include "parallel/backends/mpi.h"
#include "parallel/topology/host.h"

namespace conclave {

// What main has set up. On GPUs `link` is NCCL if each rank has one of its own, and otherwise MPI.
struct Ranks {
  const MpiSession& session;
  const Device& device;
  std::shared_ptr<Communicator> link;
};

const Ranks& ranks();

}  // namespace conclave
