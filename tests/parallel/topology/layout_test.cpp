#include "parallel/topology/layout.h"

#include "tests/support/files.h"

namespace conclave {
namespace {

using testing::ElementsAre;

// The size for hosts with these numbers of ranks, if the model needs groups of at least `needed`.
int group_size(int64_t requested, const std::vector<int>& ranks, int64_t experts, int needed = 1) {
  std::vector<int> hosts;
  for (int host = 0; host < std::ssize(ranks); ++host) hosts.insert(hosts.end(), ranks[host], host);
  return choose_expert_group(requested, hosts, experts, 1, [&](int size) { return size >= needed; })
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

TEST(Layout, ExpertGroupsStayWithinAStage) {
  EXPECT_EQ(choose_expert_group(0, std::vector(8, 0), 128, 2, [](int) { return true; }).size, 4);
  EXPECT_THAT([] { check_layout(0, 3, 8); }, rejected_with("parallel.pipeline is 3", "8 ranks"));
  EXPECT_THAT([] { check_layout(4, 4, 8); },
              rejected_with("parallel.expert is 4", "2 ranks of a stage"));
}

TEST(Layout, TokensCrossToOneRankOfEachHost) {
  const Relays relays = plan_relays({0, 0, 0, 1, 1}, 1);
  EXPECT_THAT(relays.between_hosts, ElementsAre(1, 1, 1, 4, 4));
  EXPECT_THAT(relays.within_host, ElementsAre(0, 1, 2, 3, 3));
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

}  // namespace
}  // namespace conclave
