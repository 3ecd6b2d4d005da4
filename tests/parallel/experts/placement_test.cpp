#include "parallel/experts/placement.h"

#include <gmock/gmock.h>

#include <numeric>

#include "core/util/random.h"

namespace conclave {
namespace {

using testing::ElementsAre;

TEST(Placement, FollowsSkewedLoadAndKeepsMemoryEven) {
  for (uint64_t seed = 0; seed < 40; ++seed) {
    const int ep_size = 2 << seed % 3;
    const int64_t experts = ep_size * (4 << seed % 4);
    std::vector<std::vector<int64_t>> loads(6);
    for (size_t layer = 0; layer < loads.size(); ++layer) {
      std::vector<int64_t>& load = loads[layer];
      for (int64_t e = 0; e < experts; ++e) {  // Zipf's law, with noise
        load.push_back(
            std::llround(1e4 * (0.5 + to_uniform(random_bits(seed, layer * 999 + e))) / (e + 1)));
      }
      while (std::ranges::max(load) * ep_size > std::reduce(load.begin(), load.end())) {
        *std::ranges::max_element(load) -= 100;
      }
    }
    const std::vector<Placement> placed =
        rebalance_experts({6, Placement(experts, ep_size)}, loads);
    std::vector<int64_t> held(ep_size);
    for (size_t layer = 0; layer < loads.size(); ++layer) {
      EXPECT_LT(placed[layer].imbalance(loads[layer]), 1.15) << seed;
      for (int ep_rank = 0; ep_rank < ep_size; ++ep_rank) {
        EXPECT_FALSE(placed[layer].experts_of(ep_rank).empty());
        held[ep_rank] += std::ssize(placed[layer].experts_of(ep_rank));
      }
    }
    EXPECT_LT(std::ranges::max(held) - std::ranges::min(held), experts);
    EXPECT_EQ(rebalance_experts(placed, loads), placed);
  }
}

TEST(Placement, StaysWhenLittleWouldBeGained) {
  const std::vector<Placement> even{{4, 2}};
  EXPECT_EQ(rebalance_experts(even, {{26, 26, 24, 24}}), even);
  EXPECT_EQ(rebalance_experts(even, {{90, 1, 5, 4}}), even);
}

TEST(Placement, PlacesUnevenSharesOfExperts) {
  const Placement placement(5, 3);
  EXPECT_THAT(placement.owners(), ElementsAre(0, 0, 1, 1, 2));
  EXPECT_THAT(placement.local_numbers(), ElementsAre(0, 1, 0, 1, 0));
  EXPECT_THAT(placement.experts_of(1), ElementsAre(2, 3));
}

}  // namespace
}  // namespace conclave
