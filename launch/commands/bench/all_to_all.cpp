#include <ATen/ops/zeros.h>

#include <iomanip>

#include "core/util/json.h"
#include "core/util/stopwatch.h"
#include "launch/commands/commands.h"
#include "launch/config/resolve.h"
#include "launch/job/job.h"

namespace conclave {
namespace {

// The median time of an all-to-all in which each rank sends `bytes` to every rank. No barrier is
// needed, since the all-to-all itself synchronises the ranks.
double seconds_per_exchange(const Hardware& hardware, int64_t bytes) {
  constexpr int timings = 11;
  Communicator& world = *hardware.mesh.world;
  const Tensor sent =
      at::zeros({world.size(), bytes}, at::device(hardware.device->location()).dtype(at::kByte));
  const Tensor received = sent.clone();
  const std::vector<int64_t> one_each(world.size(), 1);
  std::vector<double> seconds;
  for (int timing = 0; timing < timings; ++timing) {
    const Stopwatch stopwatch;
    world.all_to_all({{sent, one_each, received, one_each}})->wait();
    hardware.device->synchronize();
    seconds.push_back(stopwatch.seconds());
  }
  std::ranges::sort(seconds);
  return seconds[timings / 2];
}

}  // namespace

void bench_all_to_all(Job& job, const LinkOptions& options, int64_t most_bytes) {
  const int64_t ranks = job.world()->size();
  if (ranks == 1)
    throw AgreedError("bench all-to-all needs at least two ranks; run it under mpirun");
  Config config;
  job.run_on_all_ranks([&] {
    config = resolve({{"parallel.device", {{options.device}, false, "--device"}},
                      {"parallel.backend", {{options.backend}, false, "--backend"}}});
  });
  job.expect_same({{"--bytes", concat(most_bytes)}});
  const Hardware hardware = job.connect(config);
  Json sizes = Json::array();
  std::string table = "bytes sent per rank          ms        GB/s\n";
  for (const int shift : {24, 12, 8, 4, 0}) {
    const int64_t each = std::max<int64_t>(1, most_bytes / ranks >> shift);
    const double seconds = seconds_per_exchange(hardware, each);
    const double rate = static_cast<double>(each * (ranks - 1)) / seconds;
    sizes.push_back(
        {{"bytes_sent", each * (ranks - 1)}, {"seconds", seconds}, {"bytes_per_second", rate}});
    table += concat(std::setw(19), with_commas(each * (ranks - 1)), std::setw(12),
                    fixed(1e3 * seconds, 3), std::setw(12), fixed(1e-9 * rate, 3), "\n");
  }
  const Json result = {{"ranks", ranks},
                       {"hosts", job.host().count},
                       {"backend", hardware.mesh.world->backend()},
                       {"bytes_per_second", sizes.back()["bytes_per_second"]},
                       {"latency_seconds", sizes.front()["seconds"]},
                       {"sizes", sizes}};
  job.print(options.json ? to_line(result) + "\n" : table);
}

}  // namespace conclave
