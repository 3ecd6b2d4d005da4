#pragma once

#include "core/config.h"
#include "core/kernels/device.h"
#include "parallel/comm/communicator.h"
#include "parallel/estimate/footprint.h"

namespace conclave {

// A rank's place among the machines of the job.
struct Host {
  std::string name;
  int count;       // of hosts in the job
  int local_rank;  // among the ranks on this host
  int local_ranks;
  int cpus;                  // that those ranks may run on
  std::vector<int> numbers;  // of each rank's host, from 0 in order of appearance
};

// Collective. Also sets this rank's CPU threads from the affinity masks of the host's ranks,
// unless OMP_NUM_THREADS is set.
Host discover_host(Communicator& world);

// The GPU that goes with the local rank, or the CPU.
std::unique_ptr<Device> open_device(DeviceChoice choice, const Host& host);

JobShape shape_of_job(const Config& config, const Host& host, const Device& device, int ranks,
                      int expert_group_size);

// Collective. How many ranks draw on this device's memory, whichever GPUs each of them can see.
int64_t ranks_sharing(Communicator& world, const Host& host, const Device& device);

// Collective. Whether every device has a quarter of its memory left, if it holds `each_rank` bytes
// for each of its ranks, and `extra` once.
bool fits_in_memory(Communicator& world, const Host& host, const Device& device, int64_t each_rank,
                    int64_t extra = 0);

struct Link {
  std::shared_ptr<Communicator> communicator;
  std::string remark;  // why it is not the fastest back end, if it is not
};

// Collective: the communicator for tensors on `device`. Every rank makes the same choice, or gets
// the same InputError.
Link connect_devices(const std::shared_ptr<Communicator>& world, const Host& host,
                     const Device& device, const ParallelConfig& config);

}  // namespace conclave
