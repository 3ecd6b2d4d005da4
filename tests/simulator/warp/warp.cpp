#include "tests/simulator/warp/warp.h"

#include <cxxabi.h>

#include <cstring>
#include <memory>
#include <mutex>

#include "core/kernels/cuda/launch.h"
#include "tests/simulator/gpu/machine.h"
#include "tests/simulator/gpu/streams.h"
#include "tests/simulator/warp/kernel_accesses.h"
#include "tests/simulator/warp/tile_memory.h"
#include "tests/support/coroutine.h"

namespace conclave::simulator {
namespace {

constexpr size_t most_argument_bytes = 4096;
constexpr size_t stack_bytes = size_t{128} << 10;

struct Lane {
  Resumption resumption;
  bool has_finished;
  // The arguments of the `barrier_reduce` call in which this lane is waiting.
  uint64_t value;
  Combine combine;
  int team;
  std::source_location place;
};

// One kernel runs at a time.
struct Warp {
  std::mutex mutex;
  Entry kernel{};
  int64_t index = 0;
  int running = 0;
  Lane lanes[Lanes::count]{};
  Resumption scheduler{};
  struct {
    alignas(16) std::byte arguments[most_argument_bytes];
    TileMemory tile_memory;
    std::byte stacks[Lanes::count][stack_bytes + 192];  // padded against cache conflicts
  } own{};
} the_warp;

[[noreturn]] void run_lane() {
  const int index = the_warp.running;
  while (true) {
    switch_to(the_warp.scheduler, the_warp.lanes[index].resumption);
    KernelAccesses::is_checking = true;
    the_warp.kernel.run(the_warp.own.arguments, the_warp.index, {index});
    KernelAccesses::is_checking = false;
    the_warp.lanes[index].has_finished = true;
  }
}

void start_lane(int index) {
  the_warp.running = index;
  start_coroutine(run_lane, {the_warp.own.stacks[index], stack_bytes}, the_warp.scheduler);
}

bool is_at_same_call(const Lane& a, const Lane& b) {
  if (a.has_finished || b.has_finished) return a.has_finished == b.has_finished;
  return a.combine == b.combine && a.team == b.team && a.place.line() == b.place.line() &&
         a.place.column() == b.place.column();
}

// The lanes combine their values in the order of a GPU's shuffles.
void reduce(const std::string& name) {
  const int team = the_warp.lanes[0].team;
  if (team < 1 || team > Lanes::count || (team & (team - 1)) != 0)
    violation(name, " reduces over a team of ", team, " lanes");
  for (int distance = team / 2; distance > 0; distance /= 2) {
    for (int low = 0; low < Lanes::count; ++low) {
      if ((low & distance) != 0) continue;
      Lane& a = the_warp.lanes[low];
      Lane& b = the_warp.lanes[low + distance];
      const uint64_t first = a.value;
      a.value = a.combine(first, b.value);
      b.value = a.combine(b.value, first);
    }
  }
}

// Runs each lane in turn up to its next barrier. Lanes run in ascending order in even warps and in
// descending order in odd ones, so a missing sync gives a wrong result in one of them.
void run_warp(int64_t index, const std::string& name) {
  the_warp.index = index;
  for (Lane& lane : the_warp.lanes) lane.has_finished = false;
  while (true) {
    for (int i = 0; i < Lanes::count; ++i) {
      the_warp.running = index % 2 == 0 ? i : Lanes::count - 1 - i;
      switch_to(the_warp.lanes[the_warp.running].resumption, the_warp.scheduler);
    }
    for (const Lane& lane : the_warp.lanes) {
      if (!is_at_same_call(lane, the_warp.lanes[0]))
        violation("the lanes of ", name, " do not meet at the same reduction or sync");
    }
    if (the_warp.lanes[0].has_finished) return;
    reduce(name);
  }
}

std::string name_of(const Entry& kernel) {
  const std::unique_ptr<char, void (*)(void*)> full(
      abi::__cxa_demangle(kernel.mangled_name, nullptr, nullptr, nullptr), std::free);
  const std::string name = full.get();
  return "kernel " + name.substr(name.rfind(':') + 1);
}

}  // namespace

TileMemory& tile_memory() { return the_warp.own.tile_memory; }

uint64_t barrier_reduce(uint64_t value, Combine combine, int team, std::source_location place) {
  KernelAccesses::is_checking = false;
  Lane& lane = the_warp.lanes[the_warp.running];
  lane.value = value;
  lane.combine = combine;
  lane.team = team;
  lane.place = place;
  switch_to(the_warp.scheduler, lane.resumption);
  KernelAccesses::is_checking = true;
  return lane.value;
}

void Lanes::multiply(const warp::Fragment& a, const warp::Fragment& b, warp::Sums& c) const {
  using warp::pack_size;
  TileMemory& memory = tile_memory();
  const int top = lane / 4 * pack_size;
  for (int i = 0; i < pack_size; ++i) {
    const int at = (top + i) * warp::fragment_depth + lane % 4 * pack_size;
    std::memcpy(memory.a + at, &a.rows[i], sizeof(warp::Words));
    std::memcpy(memory.b + at, &b.rows[i], sizeof(warp::Words));
    std::memcpy(&memory.sums[top + i][lane % 4 * 2 * pack_size], c.rows[i], sizeof c.rows[i]);
  }
  sync();
  if (lane == 0) {
    memory.multiply(warp::fragment_depth, true, true, warp::square, warp::square);
    simulator::count(Count::product_flops, 2 * warp::fragment_depth * warp::square * warp::square);
  }
  sync();
  for (int i = 0; i < pack_size; ++i)
    std::memcpy(c.rows[i], &memory.sums[top + i][lane % 4 * 2 * pack_size], sizeof c.rows[i]);
}

void launch_warps(Entry kernel, std::span<const std::byte> arguments, int64_t warps, Count bytes) {
  const std::string name = name_of(kernel);
  if (warps < 1 || ceil_div(warps, cuda::warps_per_block) > INT32_MAX)
    violation(name, " is launched with a grid of ", warps, " warps");
  if (arguments.size() > most_argument_bytes) violation(name, " has over 4,096 bytes of arguments");
  launch([=, arguments = std::vector(arguments.begin(), arguments.end())] {
    const std::scoped_lock lock(the_warp.mutex);
    for (int lane = 0; !the_warp.kernel.run && lane < Lanes::count; ++lane) start_lane(lane);
    the_warp.kernel = kernel;
    std::ranges::copy(arguments, the_warp.own.arguments);
    const KernelAccesses accesses(name, std::as_bytes(std::span(&the_warp.own, 1)), bytes);
    for (int64_t index = warps - 1; index >= 0; --index) run_warp(index, name);
  });
}

}  // namespace conclave::simulator

// These definitions replace core/kernels/cuda/launch.cu.
namespace conclave::cuda {

const char* const kernels_name = "emulated cuda";

cudaError_t launch(const warp::Kernel& kernel, int64_t warps, cudaStream_t stream) {
  if (warps == 0) return cudaSuccess;
  if (simulator::is_broken("kernel_image")) return cudaErrorNoKernelImageForDevice;
  if (stream != simulator::Stream::current())
    simulator::violation("a kernel is launched on a stream other than the current one");
  const auto bytes = [](const auto& arguments) -> std::span<const std::byte> {
    return std::as_bytes(std::span(&arguments, 1));
  };
  simulator::launch_warps(simulator::entry_of(kernel), std::visit(bytes, kernel), warps);
  return cudaSuccess;
}

}  // namespace conclave::cuda
