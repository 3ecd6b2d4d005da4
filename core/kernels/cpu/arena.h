#pragma once

#include <cstdint>
#include <map>
#include <unordered_map>
#include <vector>

namespace conclave::cpu {

// Hands out the first gap that fits, and joins freed neighbours. So the memory that has been
// touched stays close to the most that was ever in use at once, although sizes follow the routing.
// Memory is mapped in segments, with huge pages where allowed. For one thread at a time.
class Arena {
 public:
  explicit Arena(int64_t least_segment_bytes) : least_segment_bytes_(least_segment_bytes) {}
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  // Null if the system has no more.
  [[nodiscard]] void* take(int64_t bytes);

  // False if the block is not from here.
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

// From now on, large CPU tensors come from an arena, so that a steady step neither calls the system
// for memory nor takes page faults.
void reuse_tensor_buffers();

}  // namespace conclave::cpu
