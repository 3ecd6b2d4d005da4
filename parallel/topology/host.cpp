#include "parallel/topology/host.h"

#include <ATen/Parallel.h>
#include <sched.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <iterator>
#include <map>
#include <set>

#include "core/util/control_group.h"
#include "core/util/error.h"
#include "core/util/portable.h"
#include "parallel/backends/nccl.h"
#include "parallel/topology/layout.h"

namespace conclave {
namespace {

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::string allowed_cpus() {
  cpu_set_t mask;
  std::string list;
  if (sched_getaffinity(0, sizeof mask, &mask) != 0) return list;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mask)) list += concat(cpu, " ");
  }
  return list;
}

// Collective. Returns one string per rank that identifies its host and device.
std::vector<std::string> gather_devices(Communicator& world, const std::string& host,
                                        const Device& device) {
  return gather_texts(world, concat(host, " ", device.identity()));
}

}  // namespace

Host discover_host(Communicator& world) {
  Host host{.name = host_name()};
  const std::vector<std::string> names = gather_texts(world, host.name);
  const std::vector<std::string> cpu_lists = gather_texts(world, allowed_cpus());
  std::map<std::string, int> numbers;
  std::vector<std::vector<int>> local_cpus;
  for (int rank = 0; rank < world.size(); ++rank) {
    host.numbers.push_back(numbers.try_emplace(names[rank], numbers.size()).first->second);
    if (names[rank] != host.name) continue;
    if (rank == world.rank()) host.local_rank = host.local_ranks;
    ++host.local_ranks;
    std::istringstream list(cpu_lists[rank]);
    local_cpus.emplace_back(std::istream_iterator<int>(list), std::istream_iterator<int>());
  }
  std::set<int> cpus;
  for (const std::vector<int>& own : local_cpus) cpus.insert(own.begin(), own.end());
  const int64_t quota = cpu_quota();  // the host's ranks are taken to share it
  host.cpus = static_cast<int>(std::min<int64_t>(std::ssize(cpus), quota));
  host.count = static_cast<int>(numbers.size());
  const int64_t threads =
      std::clamp<int64_t>(quota / host.local_ranks, 1, threads_for(local_cpus, host.local_rank));
  if (!std::getenv("OMP_NUM_THREADS")) at::set_num_threads(static_cast<int>(threads));
  return host;
}

std::unique_ptr<Device> open_device(DeviceChoice choice, const Host& host) {
  if (choice == DeviceChoice::cpu) return open_cpu();
  const int gpus = gpu_count();
  if (choice == DeviceChoice::automatic && gpus == 0) return open_cpu();
  return open_gpu(host.local_rank % std::max(gpus, 1));
}

JobShape shape_of_job(const Config& config, Communicator& world, const Host& host,
                      const Device& device) {
  const bool on_gpu = !device.location().is_cpu();
  const std::vector<std::string> kinds = gather_texts(world, on_gpu ? "gpu" : "cpu");
  const auto on_cpu = std::ranges::count(kinds, "cpu");
  if (on_cpu > 0 && on_cpu < world.size()) {
    reject("rank ", std::ranges::find(kinds, "cpu") - kinds.begin(),
           " found no GPU, but others did. ",
           "Give every host a GPU, or set parallel.device to cpu");
  }
  int64_t least = INT64_MAX;
  for (const std::string& bytes :
       gather_texts(world, concat(device.memory_bytes() / ranks_sharing(world, host, device)))) {
    least = std::min<int64_t>(least, std::stoll(bytes));
  }
  const bool bf16 = device.compute_type(config.train.precision) == at::kBFloat16;
  return {.ranks = world.size(),
          .ranks_per_host = ceil_div(world.size(), host.count),
          .bf16 = on_any_rank(world, world.rank() == 0 && bf16),
          .on_gpu = on_gpu,
          .bytes_per_rank = least};
}

int64_t ranks_sharing(Communicator& world, const Host& host, const Device& device) {
  const std::vector<std::string> devices = gather_devices(world, host.name, device);
  return std::ranges::count(devices, devices[world.rank()]);
}

bool fits_in_memory(Communicator& world, const Host& host, const Device& device, int64_t each_rank,
                    int64_t extra) {
  const int64_t sharing = ranks_sharing(world, host, device);
  return !on_any_rank(world, each_rank * sharing + extra > device.memory_bytes() / 4 * 3);
}

// LoRA's gradients are too small to count. Its all-to-alls meet products only if a rank has shared
// experts to run, or another micro-batch.
int sms_for_nccl(const Config& config, const JobShape& shape, const Device& device) {
  const bool has_other_work =
      config.moe.shared_experts > 0 ||
      config.step_sequences() > config.train.micro_batch_size * shape.data_parallel();
  const bool runs_beside = !config.lora.is_on() || config.parallel.shard_weights ||
                           shape.stages > 1 || (shape.expert_group > 1 && has_other_work);
  if (!config.parallel.overlap || shape.ranks == 1 || !runs_beside) return 0;
  const int64_t most = std::min<int64_t>(config.parallel.nccl_sms, device.multiprocessors() / 2);
  return static_cast<int>(std::bit_floor(static_cast<uint64_t>(most)));
}

Link connect_devices(const std::shared_ptr<Communicator>& world, const Host& host,
                     const Device& device, const ParallelConfig& config, int nccl_sms) {
  const bool on_gpu = !device.location().is_cpu();
  // NCCL tells hosts apart by NCCL_HOSTID, so ranks with different values can share a GPU.
  const char* host_id = config.backend == Backend::nccl ? std::getenv("NCCL_HOSTID") : nullptr;
  const std::vector<std::string> gpus =
      gather_devices(*world, host_id ? host_id : host.name, device);
  const bool shared = on_gpu && std::set(gpus.begin(), gpus.end()).size() < gpus.size();
  if (config.backend == Backend::nccl && (!on_gpu || shared)) {
    reject("parallel.backend is nccl, which needs a GPU for each rank, but ",
           on_gpu ? "some ranks share one" : "this job runs on CPUs", ". Set it to auto or mpi");
  }
  if (config.backend == Backend::nccl ||
      (config.backend == Backend::automatic && on_gpu && !shared && world->size() > 1)) {
    try {
      return {connect_nccl(world, config.timeout_seconds, nccl_sms), ""};
    } catch (const NcclUnavailable& error) {
      if (config.backend == Backend::nccl) throw;
      return {world, concat(error.what(),
                            "; tensors go through host memory with MPI, which is far slower")};
    }
  }
  return {world, shared ? "ranks share a GPU, so tensors go through host memory with MPI" : ""};
}

}  // namespace conclave
