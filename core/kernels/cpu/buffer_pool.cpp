#include "core/kernels/cpu/buffer_pool.h"

#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <bit>
#include <cstdlib>
#include <map>
#include <mutex>

#include "core/util/error.h"
#include "core/util/portable.h"

namespace conclave::cpu {
namespace {

constexpr int64_t smallest_pooled = int64_t{64} << 10;
constexpr int64_t huge_page = int64_t{2} << 20;

class BufferPool final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    const auto size = static_cast<int64_t>(bytes);
    if (size < smallest_pooled) return c10::GetDefaultCPUAllocator()->allocate(bytes);
    Block* block = reuse(size);
    if (!block) block = create(size);
    return {block->data, block, release, c10::DeviceType::CPU};
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }

 private:
  struct Block {
    BufferPool* pool;
    void* data;
    int64_t size;
  };

  // The smallest free block that fits without much waste; among equals, the last one freed.
  Block* reuse(int64_t size) {
    const std::scoped_lock lock(mutex_);
    const auto found = free_.lower_bound(size);
    if (found == free_.end() || found->first > size + size / 2) return nullptr;
    return free_.extract(found).mapped();
  }

  // Sizes are rounded up by at most an eighth, so that a block also suits the next step's routing.
  Block* create(int64_t size) {
    const int64_t alignment = size >= huge_page ? huge_page : 4096;
    const auto step = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(size)) / 8);
    const int64_t rounded = round_up(size, step);
    void* data = std::aligned_alloc(alignment, round_up(rounded, alignment));
    if (!data) {
      fail("out of memory: cannot allocate ", with_commas(size), " bytes. Lower ",
           "train.micro_batch_size, set train.recompute, or spread the model over more hosts");
    }
    if (size >= huge_page) madvise(data, rounded, MADV_HUGEPAGE);
    return new Block{this, data, rounded};
  }

  static void release(void* context) {
    auto* block = static_cast<Block*>(context);
    BufferPool& pool = *block->pool;
    const std::scoped_lock lock(pool.mutex_);
    pool.free_.emplace_hint(pool.free_.lower_bound(block->size), block->size, block);
  }

  std::mutex mutex_;
  std::multimap<int64_t, Block*> free_;
};

}  // namespace

void reuse_tensor_buffers() {
  static auto* const pool = new BufferPool;  // never destroyed: tensors may outlive main
  c10::SetCPUAllocator(pool);
}

}  // namespace conclave::cpu
