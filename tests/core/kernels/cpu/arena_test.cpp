#include "core/kernels/cpu/arena.h"

#include <gmock/gmock.h>

#include <set>

#include "core/util/random.h"

namespace conclave::cpu {
namespace {

constexpr int64_t mebibyte = int64_t{1} << 20;

TEST(Arena, BlocksAreAlignedAndNeverOverlap) {
  Arena arena(mebibyte);
  std::map<char*, int64_t> live;
  for (uint64_t turn = 0; turn < 5000; ++turn) {
    if (live.size() > random_bits(1, turn) % 100) {
      const auto block =
          std::next(live.begin(), static_cast<int64_t>(random_bits(2, turn) % live.size()));
      ASSERT_TRUE(arena.give_back(block->first));
      live.erase(block);
      continue;
    }
    const auto bytes = static_cast<int64_t>(1 + random_bits(3, turn) % mebibyte);
    auto* block = static_cast<char*>(arena.take(bytes));
    ASSERT_EQ(std::bit_cast<uintptr_t>(block) % 64, 0);
    block[0] = block[bytes - 1] = 1;
    for (const auto& [other, size] : live) {
      ASSERT_TRUE(block + bytes <= other || other + size <= block);
    }
    live[block] = bytes;
  }
}

// Each layer keeps one block and frees another, in sizes that drift and jump as routing does.
TEST(Arena, TouchedMemoryStaysNearTheMostInUse) {
  constexpr int64_t layers = 8;
  for (const int64_t segment : {4 * mebibyte, 256 * mebibyte}) {
    Arena arena(segment);
    std::set<uintptr_t> touched;  // mebibytes
    int64_t most_in_use = 0;
    for (int64_t step = 0; step < 1000; ++step) {
      std::vector<void*> kept;
      int64_t in_use = 0;
      for (int64_t layer = 0; layer < layers; ++layer) {
        const auto jump = static_cast<int64_t>(random_bits(step, layer) % mebibyte);
        const int64_t bytes = 4 * mebibyte + step * 4096 + jump;
        void* passing = arena.take(bytes);
        kept.push_back(arena.take(bytes));
        for (void* block : {passing, kept.back()}) {
          const auto begin = std::bit_cast<uintptr_t>(block);
          for (uintptr_t at = begin; at < begin + bytes; at += mebibyte) touched.insert(at >> 20);
        }
        in_use += bytes;
        most_in_use = std::max(most_in_use, in_use + bytes);
        arena.give_back(passing);
      }
      for (void* block : kept) arena.give_back(block);
    }
    EXPECT_LT(std::ssize(touched) * mebibyte, most_in_use * 3 / 2) << segment;
  }
}

TEST(Arena, KnowsWhatIsNotItsOwnAndWhatCannotBeHad) {
  Arena arena(mebibyte);
  int elsewhere = 0;
  EXPECT_FALSE(arena.give_back(&elsewhere));
  EXPECT_EQ(arena.take(int64_t{1} << 58), nullptr);
}

}  // namespace
}  // namespace conclave::cpu
