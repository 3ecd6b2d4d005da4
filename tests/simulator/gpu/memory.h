#pragma once

// The simulated GPU's memory, which is mapped twice. The program gets addresses in an inaccessible
// mapping, so host code that dereferences a device pointer crashes, as with a real GPU. The
// simulator uses the other mapping.

#include <map>
#include <span>
#include <vector>

#include "tests/simulator/gpu/streams.h"

namespace conclave::simulator {

// Allocates a block with all bits set, which reads as NaN or -1. Returns null if the GPU is full.
// As with LibTorch's caching allocator, the block belongs to the current stream, and is reused in
// that stream's order.
void* allocate(int64_t bytes);
void retain(void* block);
void release(void* block);

int64_t peak_allocated_bytes();

bool is_on_device(const void* address);

// Translates a device address into the simulator's accessible mapping.
char* on_host(const void* address);

struct Access {
  const void* address;
  int64_t bytes;
  bool writes;
};

// Records an access by the latest work on `stream`. It is a violation unless the access lies within
// one live block and is ordered after every conflicting access by another stream.
void touch(const Access& access, const Stream& stream, std::string_view who);

// The live block that holds `address`.
std::span<char> block_at(const void* address, std::string_view who);

// Changes the protection of a block's device addresses, which emulated kernels dereference
// directly.
void set_readable(std::span<char> block, bool readable);

using Snapshot = std::map<char*, std::vector<char>>;
Snapshot take_snapshot();
void restore(const Snapshot& snapshot);

}  // namespace conclave::simulator
