#include "core/util/contention.h"

#include <gtest/gtest.h>

namespace conclave {
namespace {

Contention after_delays(int count, double period, double delay) {
  Contention contention;
  for (int i = 1; i <= count; ++i) contention.note_delay((i - count) * period, delay);
  return contention;
}

TEST(Contention, IsHighForAWhileAfterManyLostTimeSlices) {
  const Contention contention = after_delays(10, 4e-3, 3e-3);
  EXPECT_TRUE(contention.is_high(0.5));
  EXPECT_FALSE(contention.is_high(1.5));
}

TEST(Contention, IgnoresShortDelaysRareOnesAndOneLongOne) {
  EXPECT_FALSE(after_delays(1000, 2e-4, 1e-4).is_high(0));
  EXPECT_FALSE(after_delays(100, 2e-2, 3e-3).is_high(0));
  EXPECT_FALSE(after_delays(1, 1, 30).is_high(0));
}

}  // namespace
}  // namespace conclave
