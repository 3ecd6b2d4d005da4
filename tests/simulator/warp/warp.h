#pragma once

// An emulated warp: 32 coroutines that run a kernel's real source, and synchronise at its
// reductions.
//
// Sources that call `entry` are instrumented, so that the simulator checks each load and store
// against a GPU's rules. tests/simulator/CMakeLists.txt has the flags.

#include <cstddef>
#include <cstdint>
#include <source_location>
#include <span>
#include <type_traits>
#include <typeinfo>

#include "core/kernels/warp/kernel.h"
#include "tests/simulator/gpu/counts.h"

namespace conclave::simulator {

// A reduction's binary operator. Each value is stored in the low bytes of a 64-bit word.
using Combine = uint64_t (*)(uint64_t, uint64_t);

// A barrier for all lanes. Returns the reduction of `value` over this lane's team.
uint64_t barrier_reduce(uint64_t value, Combine combine, int team, std::source_location place);

// The `lanes` interface of core/kernels/warp/lanes.h, for the emulated warp.
struct Lanes {
  using Place = std::source_location;
  static constexpr int count = 32;

  int lane;

  [[nodiscard]] int index() const { return lane; }
  static void sync(Place place = Place::current()) { barrier_reduce(0, nullptr, 1, place); }

  template <class Value>
  static Value sum(Value value, int team = count, Place place = Place::current()) {
    return reduce<Value, decltype([](Value a, Value b) { return a + b; })>(value, team, place);
  }

  template <class Value>
  static Value max(Value value, Place place = Place::current()) {
    return reduce<Value, decltype([](Value a, Value b) { return b > a ? b : a; })>(value, count,
                                                                                   place);
  }

  void multiply(const warp::Fragment& a, const warp::Fragment& b, warp::Sums& c) const;

 private:
  template <class Value, class Operation>
  static Value reduce(Value value, int team, Place place) {
    using Word = std::conditional_t<sizeof(Value) == 8, uint64_t, uint32_t>;
    const Combine combine = [](uint64_t a, uint64_t b) -> uint64_t {
      return same_bits<Word>(Operation()(same_bits<Value>(static_cast<Word>(a)),
                                         same_bits<Value>(static_cast<Word>(b))));
    };
    return same_bits<Value>(
        static_cast<Word>(barrier_reduce(same_bits<Word>(value), combine, team, place)));
  }
};

// A type-erased warp kernel.
struct Entry {
  void (*run)(const void* kernel, int64_t warp, Lanes lanes);
  const char* mangled_name;
};

template <class Kernel>
Entry entry() {
  return {[](const void* kernel, int64_t warp, Lanes lanes) {
            (*static_cast<const Kernel*>(kernel))(warp, lanes);
          },
          typeid(Kernel).name()};
}

// Returns the Entry for one of Conclave's warp kernels.
Entry entry_of(const warp::Kernel& kernel);

// Launches on the current stream. `arguments` is the kernel's struct, which is passed by value.
// Its 16-byte accesses are counted under `bytes`.
void launch_warps(Entry kernel, std::span<const std::byte> arguments, int64_t warps,
                  Count bytes = Count::bytes);

}  // namespace conclave::simulator
