#include "tests/simulator/gpu/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <mutex>

#include "core/util/error.h"
#include "core/util/portable.h"
#include "tests/simulator/gpu/graph.h"
#include "tests/simulator/gpu/machine.h"

namespace conclave::simulator {
namespace {

constexpr int64_t address_space = int64_t{192} << 30;
constexpr int64_t page = 4096;

struct PastAccess {
  const char* begin;
  const char* end;
  bool writes;
  int stream;
  int64_t time;  // on that stream's clock
  std::string who;
};

struct Block {
  int64_t bytes;
  Stream* stream;
  int owners = 1;
  std::vector<PastAccess> accesses;
};

// A freed block is reused for the same stream and size class, oldest first.
using Pool = std::pair<Stream*, int64_t>;

Pool pool_of(const Block& block) {
  return {block.stream, std::bit_ceil<uint64_t>(round_up(block.bytes, page))};
}

struct Memory {
  Memory() {
    const int file = memfd_create("simulated-gpu", MFD_CLOEXEC);
    const auto map = [&](int rights) {
      void* mapped = mmap(nullptr, address_space, rights, MAP_SHARED | MAP_NORESERVE, file, 0);
      if (mapped == MAP_FAILED) fail("cannot map the simulated GPU's memory: ", strerror(errno));
      return static_cast<char*>(mapped);
    };
    if (ftruncate(file, address_space) != 0)
      fail("cannot make the simulated GPU's memory: ", strerror(errno));
    device = map(PROT_NONE);
    host = map(PROT_READ | PROT_WRITE);
    close(file);
  }

  std::pair<char* const, Block>& find(const void* address, std::string_view who) {
    if (!is_on_device(address)) violation(who, " is given host memory");
    auto* byte = static_cast<char*>(const_cast<void*>(address));
    const auto next = live.upper_bound(byte);
    const auto found = next == live.begin() ? live.end() : std::prev(next);
    if (found == live.end() || byte >= found->first + found->second.bytes) {
      violation(who, " uses memory that is not allocated: it is out of bounds, or has been freed");
    }
    return *found;
  }

  char* device;
  char* host;
  std::mutex mutex;
  std::map<char*, Block> live;
  std::map<Pool, std::deque<char*>> pools;
  int64_t used_addresses = 0;
  int64_t allocated = 0;
  int64_t peak = 0;
};

Memory& memory() {
  static auto* const only = new Memory;  // never destroyed: tensors may outlive main
  return *only;
}

char* place(const Block& block) {
  Memory& all = memory();
  const std::scoped_lock lock(all.mutex);
  const Pool pool = pool_of(block);
  std::deque<char*>& spare = all.pools[pool];
  if (all.allocated + block.bytes > gpu_bytes) return nullptr;
  if (spare.empty()) {
    if (all.used_addresses + pool.second > address_space) return nullptr;
    spare.push_back(all.device + all.used_addresses);
    all.used_addresses += pool.second + page;  // the gap keeps an overrun out of the next block
  }
  char* address = spare.front();
  spare.pop_front();
  all.live.emplace(address, block);
  all.allocated += block.bytes;
  all.peak = std::max(all.peak, all.allocated);
  return address;
}

}  // namespace

void* allocate(int64_t bytes) {
  Stream& stream = *Stream::current();
  char* address = place({bytes, &stream});
  if (!address) return nullptr;
  stream.drain();  // a collective that this stream waits for may still be using the block
  std::memset(on_host(address), 0xff, bytes);
  if (Graph* graph = Graph::capturing()) graph->adopt(address);
  return address;
}

void retain(void* block) {
  const std::scoped_lock lock(memory().mutex);
  ++memory().find(block, "a graph").second.owners;
}

void release(void* block) {
  Memory& all = memory();
  const std::scoped_lock lock(all.mutex);
  auto& [address, freed] = all.find(block, "the allocator");
  if (--freed.owners > 0) return;
  const Clock known = freed.stream->clock();
  for (const PastAccess& past : freed.accesses) {
    if (past.time <= known[past.stream]) continue;
    violation("a tensor is freed, and so may be reused, while ", past.who, " on stream ",
              past.stream, " still needs it");
  }
  all.allocated -= freed.bytes;
  all.pools[pool_of(freed)].push_back(address);
  all.live.erase(static_cast<char*>(block));
}

int64_t peak_allocated_bytes() {
  const std::scoped_lock lock(memory().mutex);
  return memory().peak;
}

bool is_on_device(const void* address) {
  return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(memory().device) <
         address_space;
}

char* on_host(const void* address) {
  return address ? memory().host + (static_cast<const char*>(address) - memory().device) : nullptr;
}

void touch(const Access& access, const Stream& stream, std::string_view who) {
  if (access.bytes == 0) return;
  const std::scoped_lock lock(memory().mutex);
  auto& [address, block] = memory().find(access.address, who);
  const auto* begin = static_cast<const char*>(access.address);
  const char* end = begin + access.bytes;
  if (end > address + block.bytes)
    violation(who, " goes out of bounds, by ", plural(end - address - block.bytes, "byte"));
  if (Graph::capturing()) return;  // the access is checked when the graph is replayed

  const Clock known = stream.clock();
  for (const PastAccess& past : block.accesses) {
    const bool conflicts = (past.writes || access.writes) && past.begin < end && begin < past.end;
    if (!conflicts || past.time <= known[past.stream]) continue;
    violation(who, " on stream ", stream.id(), access.writes ? " writes" : " reads",
              " memory that ", past.who, " on stream ", past.stream,
              past.writes ? " writes" : " reads", ", without waiting for it");
  }
  // Forget earlier accesses that this one covers: whatever conflicts with them conflicts with it
  // too.
  std::erase_if(block.accesses, [&](const PastAccess& past) {
    return past.stream == stream.id() && begin <= past.begin && past.end <= end &&
           (access.writes || !past.writes);
  });
  block.accesses.push_back(
      {begin, end, access.writes, stream.id(), known[stream.id()], std::string(who)});
}

std::span<char> block_at(const void* address, std::string_view who) {
  const std::scoped_lock lock(memory().mutex);
  const auto& [begin, block] = memory().find(address, who);
  return {begin, static_cast<size_t>(block.bytes)};
}

void set_readable(std::span<char> block, bool readable) {
  mprotect(block.data(), block.size(), readable ? PROT_READ | PROT_WRITE : PROT_NONE);
}

Snapshot take_snapshot() {
  const std::scoped_lock lock(memory().mutex);
  Snapshot snapshot;
  for (const auto& [address, block] : memory().live) {
    snapshot[address].assign(on_host(address), on_host(address) + block.bytes);
  }
  return snapshot;
}

void restore(const Snapshot& snapshot) {
  for (const auto& [address, bytes] : snapshot) std::ranges::copy(bytes, on_host(address));
}

}  // namespace conclave::simulator
