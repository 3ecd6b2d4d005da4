#pragma once

#include "parallel/comm/communicator.h"

namespace conclave {

// Every rank throws this at the same point, and can go on without NCCL.
class NcclUnavailable : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Collective. The ranks of `bootstrap` as an NCCL group on the current GPU, once a first message
// has passed between each two of them. Each rank needs a GPU of its own.
std::shared_ptr<Communicator> connect_nccl(std::shared_ptr<Communicator> bootstrap,
                                           double timeout_seconds);

std::string nccl_version();

}  // namespace conclave
