#include "launch/experiments/sweep_slots.h"

#include "core/util/text.h"
#include "launch/job/children.h"

namespace conclave {
namespace {

int64_t number_in_environment(const char* name) {
  const char* text = std::getenv(name);
  return text ? std::strtoll(text, nullptr, 10) : 0;
}

// As CUDA_VISIBLE_DEVICES names them.
std::vector<std::string> visible_gpus() {
  std::vector<std::string> names;
  const char* given = std::getenv("CUDA_VISIBLE_DEVICES");
  std::istringstream list(given ? given : "");
  for (int i = 0; i < gpu_count(); ++i) {
    std::string name;
    names.push_back(std::getline(list, name, ',') ? name : concat(i));
  }
  return names;
}

// Points that share a host slow each other down. And mpirun, left to choose among several hosts,
// would put them all on the first.
bool takes_turns(const Sweep& sweep) {
  const auto [fewest, most] = std::ranges::minmax(sweep.points, {}, &SweepPoint::ranks);
  return sweep.kind == SweepKind::strong_scaling || sweep.kind == SweepKind::weak_scaling ||
         fewest.ranks != most.ranks || !sweep.mpirun_options.empty() ||
         number_in_environment("SLURM_JOB_NUM_NODES") > 1;
}

// How many of the largest point leave a quarter of the host's memory free.
int64_t room_in_memory(const std::vector<Config>& configs, int64_t ranks) {
  int64_t largest = 1;
  for (const Config& config : configs)
    largest = std::max(largest,
                       estimate_memory(config, {.ranks = ranks, .ranks_per_host = ranks}).peak());
  return open_cpu()->memory_bytes() / 4 * 3 / largest / ranks;
}

}  // namespace

std::vector<std::vector<std::string>> divide_host(const Sweep& sweep, const Host& host,
                                                  const std::vector<Config>& configs) {
  const int64_t ranks = std::ranges::max(sweep.points, {}, &SweepPoint::ranks).ranks;
  const auto wants_gpu = [](const Config& config) {
    return config.parallel.device != DeviceChoice::cpu;
  };
  const std::vector<std::string> gpus =
      std::ranges::any_of(configs, wants_gpu) ? visible_gpus() : std::vector<std::string>();
  const int64_t threads = sweep.threads.value_or(number_in_environment("OMP_NUM_THREADS"));
  int64_t count = sweep.slots.value_or(1);
  if (!sweep.slots && !takes_turns(sweep)) {
    count = gpus.empty() ? std::min(host.cpus / std::max<int64_t>(1, threads) / ranks,
                                    room_in_memory(configs, ranks))
                         : std::ssize(gpus) / ranks;
    if (gpus.empty() && threads <= 0) count = std::min(count, std::ssize(configs));
  }

  std::vector<std::vector<std::string>> slots(std::clamp<int64_t>(count, 1, most_slots));
  for (int64_t slot = 0; std::vector<std::string>& options : slots) {
    const int64_t share = std::max<int64_t>(1, host.cpus / ranks / std::ssize(slots));
    if (sweep.threads || slots.size() > 1)
      options = {"-x", concat("OMP_NUM_THREADS=", threads > 0 ? threads : share)};
    if (slots.size() == 1) break;
    // Each mpirun would bind its ranks to the same first cores.
    if (sweep.mpirun_options.empty()) options.insert(options.end(), {"--bind-to", "none"});
    std::string own;
    for (int64_t rank = 0; rank < std::min(ranks, std::ssize(gpus)); ++rank)
      own += concat(own.empty() ? "" : ",", gpus[(slot * ranks + rank) % gpus.size()]);
    if (!own.empty()) options.insert(options.end(), {"-x", "CUDA_VISIBLE_DEVICES=" + own});
    ++slot;
  }
  return slots;
}

}  // namespace conclave
