#include "core/model/sampler.h"

#include <gmock/gmock.h>

#include <cmath>

namespace conclave {
namespace {

TEST(Sampler, DrawsInProportionWithinItsLimits) {
  const std::vector<float> logits{std::log(0.1F), std::log(0.6F), std::log(0.3F)};
  const auto shares = [&](const SamplingOptions& options) {
    std::vector<double> counts(3);
    for (int64_t i = 0; i < 4000; ++i) counts[sample_token(logits, options, i)] += 1.0 / 4000;
    return counts;
  };
  const auto near = [](const std::vector<double>& values) {
    return testing::Pointwise(testing::DoubleNear(0.025), values);
  };
  EXPECT_THAT(shares({}), near({0.1, 0.6, 0.3}));
  EXPECT_THAT(shares({.temperature = 0}), near({0, 1, 0}));
  EXPECT_THAT(shares({.temperature = 0.5}), near({1 / 46.0, 36 / 46.0, 9 / 46.0}));
  EXPECT_THAT(shares({.top_k = 2}), near({0, 2 / 3.0, 1 / 3.0}));
  EXPECT_THAT(shares({.top_p = 0.7}), near({0, 2 / 3.0, 1 / 3.0}));
}

}  // namespace
}  // namespace conclave
