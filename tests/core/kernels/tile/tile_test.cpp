#include "core/kernels/tile/tile.h"

#include <gmock/gmock.h>

#include <set>

#include "core/util/random.h"

namespace conclave::tile {
namespace {

TEST(TileWalk, GivesEveryTileOfEveryGroupToExactlyOneBlock) {
  for (uint64_t seed = 1; seed <= 30; ++seed) {
    // Some groups are empty, and some have more rows of tiles than a band.
    std::vector<int32_t> ends;
    std::set<std::array<int32_t, 5>> expected;
    const auto columns = static_cast<int32_t>(1 + seed % 5);
    for (int32_t group = 0, begin = 0; group < 6; begin = ends[group++]) {
      const uint64_t draw = random_bits(seed, group);
      ends.push_back(begin + static_cast<int32_t>(draw % 3 == 0 ? 0 : draw % 5000));
      for (int32_t row = 0; begin + row * tile_rows < ends.back(); ++row) {
        for (int32_t column = 0; column < columns; ++column) {
          expected.insert({group, begin, ends.back(), row, column});
        }
      }
    }
    const RowProduct product{{ends.data(), 6, ends.back()}, nullptr, nullptr, nullptr, 8,
                             columns * tile_columns - 8};
    const auto blocks = static_cast<int32_t>(seed * seed % 140 + 1);
    for (int32_t block = 0; block < blocks; ++block) {
      TileWalk walk;
      Tile tile{};
      for (int32_t index = block; walk.find(product, index, tile); index += blocks) {
        ASSERT_EQ(expected.erase({tile.group, tile.begin, tile.end, tile.row, tile.column}), 1U)
            << seed;
      }
    }
    EXPECT_THAT(expected, testing::IsEmpty()) << seed;
  }
}

}  // namespace
}  // namespace conclave::tile
