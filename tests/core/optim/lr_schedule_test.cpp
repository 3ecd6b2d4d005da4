#include "core/optim/lr_schedule.h"

#include <gmock/gmock.h>

namespace conclave {
namespace {

TEST(LrSchedule, WarmsUpThenDecaysToTheMinimum) {
  OptimizerConfig config{.lr = 1, .min_lr = 0.2, .warmup_steps = 10};
  const auto rates = [&] {
    std::vector<double> values;
    for (const int64_t step : {1, 10, 55, 90, 100})
      values.push_back(learning_rate(config, step, 100));
    return values;
  };
  const auto near = [](const std::vector<double>& values) {
    return testing::Pointwise(testing::DoubleNear(1e-4), values);
  };
  EXPECT_THAT(rates(), near({0.1, 1, 0.6, 0.2241, 0.2}));
  config.schedule = LrSchedule::wsd;
  EXPECT_THAT(rates(), near({0.1, 1, 1, 0.6, 0.2}));
  config.schedule = LrSchedule::constant;
  EXPECT_THAT(rates(), near({0.1, 1, 1, 1, 1}));
}

}  // namespace
}  // namespace conclave
