#pragma once

// The GPU's memory. It is mapped twice. The program gets addresses in a mapping that cannot be
// read, so host code that follows a device pointer crashes, as it does on a GPU. The simulator
// works in the other mapping.

#include <map>
#include <span>
#include <vector>

#include "tests/simulator/gpu/streams.h"

namespace conclave::simulator {

// Filled with ones, which read as NaN or -1. As with LibTorch's caching allocator, the block
// belongs to the current stream, and is used again in that stream's order. Null if the GPU is full.
void* allocate(int64_t bytes);
void retain(void* block);
void release(void* block);

int64_t peak_allocated_bytes();

bool is_on_device(const void* address);

// The same memory, where the simulator can use it.
char* on_host(const void* address);

struct Access {
  const void* address;
  int64_t bytes;
  bool writes;
};

// Notes an access by the latest work on `stream`. It must lie within one live block, and be ordered
// after every access by another stream that it conflicts with.
void touch(const Access& access, const Stream& stream, std::string_view who);

// The live block that holds `address`.
std::span<char> block_at(const void* address, std::string_view who);

// Lets emulated kernels, which follow device pointers themselves, into a block.
void set_readable(std::span<char> block, bool readable);

using Snapshot = std::map<char*, std::vector<char>>;
Snapshot take_snapshot();
void restore(const Snapshot& snapshot);

}  // namespace conclave::simulator
