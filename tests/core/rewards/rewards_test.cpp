#include "core/rewards/rewards.h"

#include <gmock/gmock.h>

#include "core/rewards/scores.h"

namespace conclave {
namespace {

TEST(Rewards, FindTheLastNumberAsPeopleWriteIt) {
  for (const auto& [text, number] : std::vector<std::pair<std::string, std::string>>{
           {"9 * 2 = <<9*2=18>>18\n#### 18", "18"},
           {"It costs $1,250.50.", "1250.5"},
           {"\\boxed{-7}", "-7"},
           {"a loss of -$40", "-40"},
           {"−3", "-3"},
           {"pages 10-12", "12"},
           {"(2)-1", "1"},
           {"1,2,3", "3"},
           {"1234,567", "567"},
           {"1,000,0001", "1"},
           {"about .5", "0.5"},
           {"so...5", "5"},
           {"1e-05", "0.00001"},
           {"-2.50E+3", "-2500"},
           {"12 eggs, 3each", "3"},
           {"007.000", "7"},
           {"-0.0", "0"},
           {"123456789012345678901234567891", "123456789012345678901234567891"}})
    EXPECT_EQ(last_number(text), number) << text;
  EXPECT_EQ(last_number("none. -"), std::nullopt);
}

TEST(Rewards, AreSummed) {
  Rewards rewards({"number", "exact", "pattern:^é+ \\d"}, "key", 1);
  const PromptRow row{.answer = "#### 1,000"};
  EXPECT_EQ(rewards.score(row, "éé 1000.0", {}), 2);
  EXPECT_EQ(rewards.score(row, "#### 1,000\n", {}), 2);
  EXPECT_EQ(rewards.score(row, "1000 or 999", {}), 0);
}

TEST(Scores, AnIntervalOfFewRowsHasStudentsWidth) {
  const Json difference = paired_difference({1, {1, 0}}, {1, {0, 0}});
  EXPECT_NEAR(difference["interval"][1].get<double>(), 0.5 + 12.7062 * 0.5, 2e-3);
  EXPECT_TRUE(paired_difference({1, {1}}, {1, {0}})["interval"].is_null());
}

TEST(Scores, EqualRewardsHaveNoAdvantageWhateverTheirRounding) {
  EXPECT_THAT(advantages_in(std::vector{0.1, 0.1, 0.1}), testing::Each(0.0));
}

}  // namespace
}  // namespace conclave
