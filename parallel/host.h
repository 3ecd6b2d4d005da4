#pragma once

#include "core/config.h"
#include "core/kernels/device.h"
#include "parallel/communicator.h"

namespace conclave {

// A rank's place among the machines of the job.
struct Host {
  std::string name;
  int count;                  // of hosts in the job
  int local_rank;             // among the ranks on this host
  int fewest_ranks_per_host;  // the same on every rank
};

// Collective. Also sets this rank's CPU threads from the affinity masks of the host's ranks,
// unless OMP_NUM_THREADS is set.
Host settle_on_host(Communicator& world);

// The GPU that goes with the local rank, or the CPU.
std::unique_ptr<Device> open_device(DeviceChoice choice, const Host& host);

struct Link {
  std::shared_ptr<Communicator> communicator;
  std::string remark;  // why it is not the fastest back end, if it is not
};

// Collective: the communicator for tensors on `device`. Every rank makes the same choice, or gets
// the same InputError.
Link connect_devices(const std::shared_ptr<Communicator>& world, const Host& host,
                     const Device& device, const ParallelConfig& config);

}  // namespace conclave
