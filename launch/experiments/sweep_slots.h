#pragma once

#include "launch/experiments/sweep_file.h"
#include "parallel/topology/host.h"

namespace conclave {

// One entry for each point that may run at a time: the options for mpirun that give it its share of
// this host's cores or GPUs. `configs` are of the pending points that wait for no other.
std::vector<std::vector<std::string>> divide_host(const Sweep& sweep, const Host& host,
                                                  const std::vector<Config>& configs);

}  // namespace conclave
