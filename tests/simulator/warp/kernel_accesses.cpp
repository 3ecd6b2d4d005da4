#include "tests/simulator/warp/kernel_accesses.h"

#include "tests/simulator/gpu/counts.h"
#include "tests/simulator/gpu/graph.h"
#include "tests/simulator/gpu/machine.h"

namespace conclave::simulator {
namespace {

// A block that the kernel has used, with the address range that it read ([0]) and wrote ([1]).
struct Used {
  char* begin;
  size_t bytes;
  const char* first[2];
  const char* end[2];
};

// The running kernel's state. It is plain data, so that the checks call no inline library function,
// which might be instrumented itself.
struct Running {
  std::string name;
  const char* own = nullptr;
  size_t own_bytes = 0;
  Used used[512]{};  // a kernel may reach the pages of many sequences
  int used_count = 0;
  int64_t vector_bytes = 0;
  int64_t slow_accesses = 0;
} running;

[[gnu::always_inline]] inline bool lies_in(const char* address, size_t bytes, const char* begin,
                                           size_t size) {
  const size_t offset = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(begin);
  return offset < size && bytes <= size - offset;
}

[[gnu::noinline]] Used& open_block(const char* address, size_t bytes) {
  KernelAccesses::is_checking = false;
  const std::span<char> block = block_at(address, running.name);
  if (!lies_in(address, bytes, block.data(), block.size()))
    violation(running.name, " goes out of bounds");
  if (running.used_count == std::ssize(running.used))
    violation(running.name, " uses more blocks than the simulator can follow");
  set_readable(block, true);
  char* const end = block.data() + block.size();
  Used& used = running.used[running.used_count++] = {
      block.data(), block.size(), {end, end}, {block.data(), block.data()}};
  KernelAccesses::is_checking = true;
  return used;
}

[[noreturn, gnu::noinline]] void refuse_alignment(size_t bytes) {
  KernelAccesses::is_checking = false;
  violation(running.name, " makes a misaligned access of ", bytes, " bytes");
}

[[gnu::always_inline]] inline void check(const char* address, size_t bytes, size_t alignment,
                                         int writes) {
  if (lies_in(address, bytes, running.own, running.own_bytes) || !KernelAccesses::is_checking)
    return;
  if (reinterpret_cast<uintptr_t>(address) % alignment != 0) refuse_alignment(bytes);
  Used* used = running.used;
  Used* const last = used + running.used_count;
  while (used != last && !lies_in(address, bytes, used->begin, used->bytes)) ++used;
  if (used == last) used = &open_block(address, bytes);
  if (address < used->first[writes]) used->first[writes] = address;
  if (address + bytes > used->end[writes]) used->end[writes] = address + bytes;
}

}  // namespace

KernelAccesses::KernelAccesses(std::string kernel, std::span<const std::byte> own, Count bytes)
    : bytes_(bytes) {
  running = {std::move(kernel), reinterpret_cast<const char*>(own.data()), own.size()};
}

KernelAccesses::~KernelAccesses() {
  for (const Used& used : std::span(running.used, running.used_count)) {
    set_readable({used.begin, used.bytes}, false);
    for (const int writes : {0, 1}) {
      if (used.end[writes] <= used.first[writes]) continue;
      touch({used.first[writes], used.end[writes] - used.first[writes], writes == 1},
            *Stream::current(), running.name);
    }
  }
  count(bytes_, running.vector_bytes);
  count(Count::slow_accesses, running.slow_accesses);
}

}  // namespace conclave::simulator

using conclave::simulator::check;

namespace conclave::warp {

// The compiler may split a vector access into scalar ones, so an Array reports its own.
void note_array_access(const void* address, int bytes) {
  if (reinterpret_cast<uintptr_t>(address) % bytes != 0) simulator::refuse_alignment(bytes);
  const simulator::Running& kernel = simulator::running;
  if (simulator::lies_in(static_cast<const char*>(address), bytes, kernel.own, kernel.own_bytes))
    return;
  bytes == 16 ? simulator::running.vector_bytes += bytes : ++simulator::running.slow_accesses;
}

}  // namespace conclave::warp

// The hooks that GCC's -fsanitize=kernel-address calls. No sanitizer runtime is linked for them.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
#define CHECK_ACCESSES_OF(bytes)                                                              \
  void __asan_load##bytes##_noabort(const char* address) { check(address, bytes, bytes, 0); } \
  void __asan_store##bytes##_noabort(const char* address) { check(address, bytes, bytes, 1); }

extern "C" {
CHECK_ACCESSES_OF(1)
CHECK_ACCESSES_OF(2)
CHECK_ACCESSES_OF(4)
CHECK_ACCESSES_OF(8)
CHECK_ACCESSES_OF(16)
void __asan_loadN_noabort(const char* address, size_t bytes) { check(address, bytes, 1, 0); }
void __asan_storeN_noabort(const char* address, size_t bytes) { check(address, bytes, 1, 1); }
void __asan_handle_no_return() {}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
