#include "core/kernels/cpu/arena.h"

#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>

#include "core/util/error.h"
#include "core/util/portable.h"

namespace conclave::cpu {
namespace {

constexpr int64_t cache_line = 64;
constexpr int64_t huge_page = int64_t{2} << 20;
constexpr int64_t smallest_in_arena = int64_t{64} << 10;

// A block can be freed from its address alone. oneDNN uses this allocator too, and requires that.
class TensorAllocator final : public c10::Allocator {
 public:
  static TensorAllocator& instance() {
    static auto* const only = new TensorAllocator;  // never destroyed: tensors may outlive main
    return *only;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = bytes == 0 ? nullptr : obtain(static_cast<int64_t>(bytes));
    return {data, data, release, c10::DeviceType::CPU};
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }

 private:
  void* obtain(int64_t bytes) {
    const std::scoped_lock lock(mutex_);
    void* data = bytes < smallest_in_arena
                     ? std::aligned_alloc(cache_line, round_up(bytes, cache_line))
                     : arena_.take(bytes);
    if (data) return data;
    fail("out of memory: cannot allocate ", with_commas(bytes), " bytes. Lower ",
         "train.micro_batch_size, set train.recompute, or spread the model over more hosts");
  }

  static void release(void* data) {
    TensorAllocator& self = instance();
    const std::scoped_lock lock(self.mutex_);
    if (!self.arena_.give_back(data)) std::free(data);
  }

  std::mutex mutex_;
  Arena arena_{int64_t{256} << 20};
};

}  // namespace

Arena::~Arena() {
  for (const Segment& segment : segments_) munmap(segment.begin, segment.bytes);
}

void* Arena::take(int64_t bytes) {
  bytes = round_up(bytes, cache_line);
  for (size_t index = 0; index < segments_.size() || grow(bytes); ++index) {
    auto& gaps = segments_[index].gaps;
    const auto fit = std::ranges::find_if(gaps, [&](auto gap) { return gap.second >= bytes; });
    if (fit == gaps.end()) continue;
    const auto [block, room] = *fit;
    gaps.erase(fit);
    if (room > bytes) gaps[block + bytes] = room - bytes;
    taken_[block] = {index, bytes};
    return block;
  }
  return nullptr;
}

bool Arena::give_back(void* block) {
  const auto taken = taken_.extract(block);
  if (!taken) return false;
  auto& gaps = segments_[taken.mapped().segment].gaps;
  const auto join_next = [&](auto gap) {
    if (const auto next = gaps.extract(gap->first + gap->second)) gap->second += next.mapped();
  };
  const auto freed = gaps.emplace(static_cast<char*>(block), taken.mapped().bytes).first;
  join_next(freed);
  if (freed != gaps.begin()) join_next(std::prev(freed));
  return true;
}

// Segments are oversized, because an exact fit could not be reused for a slightly larger block in
// the next step.
bool Arena::grow(int64_t bytes) {
  return add_segment(std::max(8 * bytes, least_segment_bytes_)) || add_segment(bytes);
}

bool Arena::add_segment(int64_t bytes) {
  bytes = round_up(bytes, huge_page);
  void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return false;
  madvise(mapped, bytes, MADV_HUGEPAGE);
  auto* begin = static_cast<char*>(mapped);
  segments_.push_back({begin, bytes, {{begin, bytes}}});
  return true;
}

void reuse_tensor_buffers() { c10::SetCPUAllocator(&TensorAllocator::instance()); }

}  // namespace conclave::cpu
