#include "parallel/layout.h"

#include <atomic>
#include <future>

#include "parallel/backends/watchdog.h"
#include "tests/support/files.h"

namespace conclave {
namespace {

using testing::ElementsAre;

TEST(Layout, ExpertGroupsStayWithinAHost) {
  EXPECT_EQ(choose_expert_group_size(0, 32, 8, 128), 8);
  EXPECT_EQ(choose_expert_group_size(0, 6, 6, 4), 3);
  EXPECT_EQ(choose_expert_group_size(16, 32, 8, 128), 16);
  EXPECT_THAT([] { choose_expert_group_size(3, 4, 4, 8); },
              rejected_with("parallel.expert", "4 ranks"));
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

TEST(Watchdog, NamesACollectiveThatRunsPastTheDeadlineButNotOneThatQueues) {
  std::promise<std::string> failure;
  std::atomic<int> polls = 0;
  Watchdog watchdog(0.02, [&](const std::string& message) { failure.set_value(message); });
  watchdog.watch("all-gather", [&] {
    return ++polls < 10 ? Watchdog::State::queued : Watchdog::State::finished;
  });
  watchdog.watch("all-to-all", [] { return Watchdog::State::running; });
  EXPECT_THAT(failure.get_future().get(),
              testing::ContainsRegex("^all-to-all .*parallel.timeout_seconds"));
}

TEST(Watchdog, PassesOnAnAsynchronousError) {
  std::promise<std::string> failure;
  Watchdog watchdog(100, [&](const std::string& message) { failure.set_value(message); });
  watchdog.watch("all-reduce", []() -> Watchdog::State { fail("the link is down"); });
  EXPECT_EQ(failure.get_future().get(), "the link is down");
}

}  // namespace
}  // namespace conclave
