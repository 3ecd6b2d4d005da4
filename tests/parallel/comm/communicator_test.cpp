#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include "parallel/comm/collective_check.h"
#include "tests/support/ranks.h"

namespace conclave {
namespace {

void expect_known_values(Communicator& group, int64_t size) {
  for (const auto& [operation, passed] :
       check_collectives(group, ranks().device.location(), size)) {
    EXPECT_TRUE(passed) << operation << " of " << size << " with " << group.backend();
  }
}

TEST(Communicator, GivesKnownValues) {
  for (const int64_t size : {1, 1000, 600'001}) expect_known_values(*ranks().link, size);
}

TEST(Communicator, SendsLargeMessagesInPieces) {
  expect_known_values(*ranks().session.world({.timeout_seconds = 100, .piece_bytes = 1001}), 5000);
}

TEST(Communicator, GivesEveryRankTheSameBits) {
  Communicator& group = *ranks().link;
  at::manual_seed(group.rank());
  const Tensor all = at::randn({group.size(), 1000}).to(ranks().device.location());
  group.all_reduce(all[group.rank()])->wait();
  group.all_gather(all.flatten())->wait();
  EXPECT_TRUE(all.equal(all[0].expand_as(all)));
}

TEST(Communicator, KeepsTensorsThatTheCallerHasDropped) {
  Communicator& group = *ranks().link;
  const auto options = at::device(ranks().device.location());
  const std::vector<int64_t> rows(group.size(), 100'000);
  const Tensor received = at::empty({group.size() * rows[0], 1}, options);
  const Pending pending = group.all_to_all({{at::ones_like(received), rows, received, rows}});
  const Tensor likely_in_the_same_place = at::zeros_like(received);
  pending->wait();
  EXPECT_TRUE(received.eq(1).all().item<bool>());
}

TEST(MpiSession, RefusesAProcessThatHasStartedMpi) {
  if (ranks().link->size() == 1) GTEST_SKIP() << "one rank needs no MPI";
  EXPECT_THAT([] { const MpiSession second; }, testing::ThrowsMessage<std::runtime_error>(
                                                   testing::HasSubstr("do not call MPI_Init")));
}

TEST(Communicator, GathersTextsOfAnyLength) {
  const auto world = ranks().session.world({});
  const std::vector<std::string> texts = gather_texts(*world, std::string(world->rank(), '\0'));
  for (size_t rank = 0; rank < texts.size(); ++rank)
    EXPECT_EQ(texts[rank], std::string(rank, '\0'));
}

}  // namespace
}  // namespace conclave
