#include "parallel/backends/watchdog.h"

#include <gmock/gmock.h>

#include <atomic>
#include <future>

#include "core/util/error.h"

namespace conclave {
namespace {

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
