#include "parallel/experts/copies.h"

#include <gmock/gmock.h>

#include <numeric>
#include <set>

#include "core/util/random.h"

namespace conclave {
namespace {

double imbalance(const Placement& placement, const Copies& copies,
                 const std::vector<int64_t>& loads) {
  return static_cast<double>(Holdings(placement, copies).divide(loads).busiest()) *
         placement.ep_size() / static_cast<double>(std::reduce(loads.begin(), loads.end()));
}

std::vector<int64_t> skewed_loads(int64_t experts, uint64_t seed) {
  std::vector<int64_t> loads(experts);
  for (int64_t e = 0; e < experts; ++e)
    loads[e] = std::llround(1000 * std::exp(random_normal(seed, e)));
  return loads;
}

TEST(Copies, EvenOutSkewedLoadsWithinTheirSlots) {
  for (uint64_t seed = 0; seed < 20; ++seed) {
    const Placement placement(32, seed % 2 == 0 ? 8 : 16);
    const std::vector<int64_t> loads = skewed_loads(32, seed);
    const Copies copies = choose_copies(placement, loads, {}, {.slots = 2});
    EXPECT_LT(imbalance(placement, copies, loads), 1.05) << seed;
    std::set<std::pair<int64_t, int64_t>> slots;
    for (const Copy& copy : copies) {
      EXPECT_LT(copy.slot, 2);
      EXPECT_NE(copy.rank, placement.owners()[copy.expert]);
      EXPECT_TRUE(slots.emplace(copy.rank, copy.slot).second);
    }
    const Holdings holdings(placement, copies);
    const std::vector<int64_t> shares = holdings.divide(loads).shares;
    for (int64_t e = 0; e < 32; ++e) {
      EXPECT_EQ(
          std::reduce(shares.begin() + holdings.firsts[e], shares.begin() + holdings.firsts[e + 1]),
          loads[e]);
    }
  }
}

TEST(Copies, AreNotMadeForEvenLoadsOrIfTheyCostMoreThanTheyGain) {
  const Placement placement(8, 4);
  EXPECT_THAT(choose_copies(placement, std::vector<int64_t>(8, 100), {}, {.slots = 2}),
              testing::IsEmpty());
  const std::vector<int64_t> loads{200, 100, 100, 100, 100, 100, 100, 100};
  EXPECT_THAT(choose_copies(placement, loads, {}, {.slots = 2, .cost = 200}), testing::IsEmpty());
  EXPECT_THAT(choose_copies(placement, loads, {}, {.slots = 2, .cost = 10}),
              testing::Not(testing::IsEmpty()));
}

TEST(Copies, StayOnTheOwnersHostIfThatIsEnough) {
  const Placement placement(8, 4);
  const std::vector<int> hosts{0, 0, 1, 1};
  const std::vector<int64_t> loads{500, 100, 100, 100, 100, 100, 100, 500};
  const Copies copies = choose_copies(placement, loads, {}, {.slots = 1, .hosts = hosts});
  EXPECT_EQ(imbalance(placement, copies, loads), 1);
  for (const Copy& copy : copies)
    EXPECT_EQ(hosts[copy.rank], hosts[placement.owners()[copy.expert]]);
}

TEST(Copies, AreKeptWhileTheLoadChangesLittle) {
  const Placement placement(32, 8);
  std::vector<int64_t> loads = skewed_loads(32, 1);
  const Copies present = choose_copies(placement, loads, {}, {.slots = 2});
  for (int64_t e = 0; e < 32; ++e) loads[e] += loads[e] * (e % 3 - 1) / 50;
  EXPECT_EQ(choose_copies(placement, loads, present, {.slots = 2}), present);
}

}  // namespace
}  // namespace conclave
