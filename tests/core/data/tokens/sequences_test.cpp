#include "core/data/tokens/sequences.h"

#include <numeric>
#include <set>

#include "tests/support/files.h"

namespace conclave {
namespace {

using testing::ElementsAre;

TEST(Permute, IsAPermutationOfAnySize) {
  for (const int64_t size : {1, 2, 3, 4, 5, 16, 17, 255, 1000}) {
    std::set<int64_t> seen;
    for (int64_t i = 0; i < size; ++i) seen.insert(permute(i, size, size));
    EXPECT_EQ(std::ssize(seen), size);
    EXPECT_EQ(*seen.rbegin(), size - 1);
  }
}

Corpus counting(int64_t count) {
  const Folder folder;
  std::vector<uint16_t> tokens(count);
  std::iota(tokens.begin(), tokens.end(), 0);
  return Corpus({folder.write("tokens", token_file(tokens))});
}

TEST(Sequences, TakeEachOnceAnEpochInANewOrder) {
  std::vector<int32_t> out(3);
  std::vector<int32_t> targets(3);
  Sequences({{counting(62)}}, 3, 100).read(22, 1, out.data(), targets.data());
  EXPECT_THAT(out, ElementsAre(6, 7, 8));
  EXPECT_THAT(targets, ElementsAre(7, 8, 9));

  const Sequences shuffled({{counting(62)}}, 3, 100, 1);
  ASSERT_EQ(shuffled.per_epoch(), 20);
  std::vector<std::vector<int32_t>> starts(2);
  for (int64_t place = 0; place < 40; ++place) {
    shuffled.read(place, 1, out.data(), targets.data());
    starts[place / 20].push_back(out[0]);
  }
  EXPECT_EQ(std::set(starts[0].begin(), starts[0].end()).size(), 20U);
  EXPECT_NE(starts[0], starts[1]);
  EXPECT_THAT(starts[0], testing::UnorderedElementsAreArray(starts[1]));
}

TEST(Sequences, MixByWeightWithoutSkippingOrRepeating) {
  const Corpus all = counting(3000);
  const Sequences mixed(
      {{all.slice(0, 1000), 5}, {all.slice(1000, 2000), 0.5}, {all.slice(2000, 3000), 4.5}}, 1,
      3000);
  std::array<int32_t, 3> taken{};
  std::array<int32_t, 1> out{};
  std::array<int32_t, 1> targets{};
  for (int64_t place = 0; place < 1000; ++place) {
    mixed.read(place, 1, out.data(), targets.data());
    ASSERT_EQ(out[0] % 1000, taken[out[0] / 1000]++);
    ASSERT_NEAR(taken[0], 0.5 * (place + 1), 1.01);
    ASSERT_NEAR(taken[1], 0.05 * (place + 1), 1.01);
  }
}

}  // namespace
}  // namespace conclave
