#include "core/kernels/cpu/buffer_pool.h"

#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <bit>
#include <cstdlib>
#include <map>
#include <mutex>
#include <unordered_map>

#include "core/util/error.h"
#include "core/util/portable.h"

namespace conclave::cpu {
namespace {

constexpr int64_t smallest_pooled = int64_t{64} << 10;
constexpr int64_t huge_page = int64_t{2} << 20;

// A block is known by its address alone, which oneDNN needs of the allocator that it borrows.
class BufferPool final : public c10::Allocator {
 public:
  static BufferPool& instance() {
    static auto* const pool = new BufferPool;  // never destroyed: tensors may outlive main
    return *pool;
  }

  c10::DataPtr allocate(size_t bytes) override {
    const auto size = static_cast<int64_t>(bytes);
    void* data = size < smallest_pooled ? obtain(size, 64) : take(size);
    return {data, data, release, c10::DeviceType::CPU};
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }

 private:
  static void* obtain(int64_t size, int64_t alignment) {
    if (size == 0) return nullptr;
    if (void* data = std::aligned_alloc(alignment, round_up(size, alignment))) return data;
    fail("out of memory: cannot allocate ", with_commas(size), " bytes. Lower ",
         "train.micro_batch_size, set train.recompute, or spread the model over more hosts");
  }

  // The smallest free block that fits without much waste; among equals, the last one freed.
  // A new one is rounded up by at most an eighth, so that it also suits the next step's routing.
  void* take(int64_t size) {
    const std::scoped_lock lock(mutex_);
    const auto found = free_.lower_bound(size);
    if (found != free_.end() && found->first <= size + size / 2)
      return free_.extract(found).mapped();
    const auto step = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(size)) / 8);
    const int64_t rounded = round_up(size, step);
    void* data = obtain(rounded, size >= huge_page ? huge_page : 4096);
    if (size >= huge_page) madvise(data, rounded, MADV_HUGEPAGE);
    sizes_[data] = rounded;
    return data;
  }

  static void release(void* data) {
    BufferPool& pool = instance();
    const std::scoped_lock lock(pool.mutex_);
    const auto block = pool.sizes_.find(data);
    if (block == pool.sizes_.end()) return std::free(data);
    pool.free_.emplace_hint(pool.free_.lower_bound(block->second), block->second, data);
  }

  std::mutex mutex_;
  std::unordered_map<void*, int64_t> sizes_;  // of all pooled blocks
  std::multimap<int64_t, void*> free_;
};

}  // namespace

void reuse_tensor_buffers() { c10::SetCPUAllocator(&BufferPool::instance()); }

}  // namespace conclave::cpu
