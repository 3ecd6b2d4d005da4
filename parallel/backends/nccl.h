#pragma once

#include "parallel/communicator.h"

namespace conclave {

// The ranks of `bootstrap` as an NCCL group on the current GPU. Each rank needs a GPU of its own.
std::shared_ptr<Communicator> connect_nccl(std::shared_ptr<Communicator> bootstrap,
                                           double timeout_seconds);

std::string nccl_version();

}  // namespace conclave
