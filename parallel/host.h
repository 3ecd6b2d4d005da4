#pragma once

#include "core/config.h"
#include "core/kernels/device.h"
#include "parallel/communicator.h"

namespace conclave {

// A rank's place among the machines of the job.
struct Host {
  std::string name;
  int count;       // of hosts in the job
  int local_rank;  // among the ranks on this host
  int local_ranks;
  std::vector<int> numbers;  // of each rank's host, from 0 in order of appearance
};

// Collective. Also sets this rank's CPU threads from the affinity masks of the host's ranks,
// unless OMP_NUM_THREADS is set.
Host settle_on_host(Communicator& world);

// The GPU that goes with the local rank, or the CPU.
std::unique_ptr<Device> open_device(DeviceChoice choice, const Host& host);

// Collective. Whether weights, gradients and optimizer state leave every rank a quarter of its
// memory, with expert groups of this size.
bool model_fits(Communicator& world, const Host& host, const Device& device, const Config& config,
                int expert_group_size);

struct Link {
  std::shared_ptr<Communicator> communicator;
  std::string remark;  // why it is not the fastest back end, if it is not
};

// Collective: the communicator for tensors on `device`. Every rank makes the same choice, or gets
// the same InputError.
Link connect_devices(const std::shared_ptr<Communicator>& world, const Host& host,
                     const Device& device, const ParallelConfig& config);

}  // namespace conclave
