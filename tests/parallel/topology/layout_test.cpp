#include "parallel/topology/layout.h"

#include <atomic>
#include <future>
#include <numeric>

#include "core/util/random.h"
#include "parallel/backends/watchdog.h"
#include "parallel/experts/placement.h"
#include "tests/support/files.h"

namespace conclave {
namespace {

using testing::ElementsAre;

// The size for hosts with these numbers of ranks, if the model needs groups of at least `needed`.
int group_size(int64_t requested, const std::vector<int>& ranks, int64_t experts, int needed = 1) {
  std::vector<int> hosts;
  for (int host = 0; host < std::ssize(ranks); ++host) hosts.insert(hosts.end(), ranks[host], host);
  return choose_expert_group(requested, hosts, experts, [&](int size) { return size >= needed; })
      .size;
}

TEST(Layout, ExpertGroupsStayWithinAHostWhenTheyFit) {
  EXPECT_EQ(group_size(0, {8, 8, 8, 8}, 128), 8);
  EXPECT_EQ(group_size(0, {8, 8, 8, 8}, 128, 9), 16);
  EXPECT_EQ(group_size(0, {8, 8, 8, 8}, 128, 1000), 32);
  EXPECT_EQ(group_size(0, {4, 6, 6}, 128), 2);
  EXPECT_EQ(group_size(0, {6}, 4), 3);
  EXPECT_EQ(group_size(16, {8, 8, 8, 8}, 128), 16);
  EXPECT_THAT([] { group_size(3, {4}, 8); }, rejected_with("parallel.expert", "4 ranks"));
  EXPECT_THAT(form_groups({0, 1, 0, 1}, 2), ElementsAre(0, 1, 0, 1));
}

TEST(Layout, TokensCrossToOneMemberOfEachHost) {
  const Relays relays = plan_relays({0, 0, 0, 1, 1}, 1);
  EXPECT_THAT(relays.between_hosts, ElementsAre(1, 1, 1, 4, 4));
  EXPECT_THAT(relays.within_host, ElementsAre(0, 1, 2, 3, 3));
}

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

TEST(Layout, PlacesUnevenSharesOfExperts) {
  const Placement placement(5, 3);
  EXPECT_THAT(placement.owners(), ElementsAre(0, 0, 1, 1, 2));
  EXPECT_THAT(placement.local_numbers(), ElementsAre(0, 1, 0, 1, 0));
  EXPECT_THAT(placement.experts_of(1), ElementsAre(2, 3));
}

TEST(Layout, MicroBatchesDoNotDependOnTheRankCount) {
  for (int ranks = 1; ranks <= 7; ++ranks) {
    std::map<int64_t, int64_t> sizes;
    for (int rank = 0; rank < ranks; ++rank) {
      const std::vector<MicroBatch> share = share_of_batch(10, 3, rank, ranks);
      EXPECT_EQ(std::ssize(share), (4 + ranks - 1) / ranks);
      for (const auto& [first, size] : share) {
        if (size > 0) sizes[first] += size;
      }
    }
    EXPECT_EQ(sizes, (std::map<int64_t, int64_t>{{0, 3}, {3, 3}, {6, 3}, {9, 1}}));
  }
}

TEST(Layout, ThreadsFollowAffinityAndNeighbours) {
  EXPECT_EQ(threads_for({{0}, {1}}, 0), 1);
  EXPECT_EQ(threads_for({{0, 1, 2}, {3}}, 0), 3);
  EXPECT_EQ(threads_for({3, {0, 1, 2, 3, 4, 5}}, 2), 2);
  EXPECT_EQ(threads_for({4, {0, 1}}, 3), 1);
}

std::string late(const std::string& name) { return name + " is late"; }

TEST(Watchdog, NamesACollectiveThatRunsPastTheDeadlineButNotOneThatQueues) {
  std::promise<std::string> failure;
  std::atomic<int> polls = 0;
  Watchdog watchdog(0.02, late, [&](const std::string& message) { failure.set_value(message); });
  watchdog.watch("all-gather", [&] {
    return ++polls < 10 ? Watchdog::State::queued : Watchdog::State::finished;
  });
  watchdog.watch("all-to-all", [] { return Watchdog::State::running; });
  EXPECT_EQ(failure.get_future().get(), "all-to-all is late");
}

TEST(Watchdog, PassesOnAnAsynchronousError) {
  std::promise<std::string> failure;
  Watchdog watchdog(100, late, [&](const std::string& message) { failure.set_value(message); });
  watchdog.watch("all-reduce", []() -> Watchdog::State { fail("the link is down"); });
  EXPECT_EQ(failure.get_future().get(), "the link is down");
}

}  // namespace
}  // namespace conclave
