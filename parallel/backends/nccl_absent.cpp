// Stands in for nccl.cpp in a build without CUDA.

#include "core/util/error.h"
#include "parallel/backends/nccl.h"

namespace conclave {

// NOLINTNEXTLINE(performance-unnecessary-value-param): the real one keeps its argument
std::shared_ptr<Communicator> connect_nccl(std::shared_ptr<Communicator> /*bootstrap*/,
                                           double /*timeout_seconds*/, int /*most_sms*/) {
  fail("this build has no NCCL");
}

std::string nccl_version() { return "not built in"; }

}  // namespace conclave
