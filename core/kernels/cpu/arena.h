#pragma once

#include <cstdint>
#include <map>
#include <unordered_map>
#include <vector>

namespace conclave::cpu {

// A first-fit allocator that merges adjacent free blocks. Buffer sizes vary with the routing, and
// first fit keeps the resident memory close to the peak in use. Memory is mapped in segments, with
// huge pages where allowed. It is not thread-safe.
class Arena {
 public:
  explicit Arena(int64_t least_segment_bytes) : least_segment_bytes_(least_segment_bytes) {}
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  // Allocates a block. Returns null if the system is out of memory.
  [[nodiscard]] void* take(int64_t bytes);

  // Frees a block. Returns false if it was not allocated by this arena.
  bool give_back(void* block);

 private:
  struct Segment {
    char* begin;
    int64_t bytes;
    std::map<char*, int64_t> gaps;
  };
  struct Block {
    size_t segment;
    int64_t bytes;
  };

  bool grow(int64_t bytes);
  bool add_segment(int64_t bytes);

  int64_t least_segment_bytes_;
  std::vector<Segment> segments_;
  std::unordered_map<void*, Block> taken_;
};

// Makes LibTorch allocate large CPU tensors from an arena, so that a steady-state step makes no
// system call for memory and takes no page faults.
void reuse_tensor_buffers();

}  // namespace conclave::cpu
