#include "core/kernels/cpu/sampler.h"

#include <ATen/ops/tensor.h>
#include <gmock/gmock.h>

#include <cmath>
#include <numeric>

#include "core/kernels/ops/logits.h"
#include "core/util/random.h"

namespace conclave {
namespace {

float uniform_at(int64_t position) { return to_uniform(random_bits(1, position)); }

// What a CPU draws, which must be what a GPU's operations do.
int32_t sample_token(const std::vector<float>& logits, const SamplingOptions& options,
                     int64_t position) {
  const int32_t token = cpu::sample_token(logits, options, uniform_at(position));
  if (position < 360) {
    const DrawRequest request{at::tensor({0}, at::kLong),
                              at::tensor({uniform_at(position)}, at::kFloat), std::ssize(logits),
                              options, at::kFloat};
    EXPECT_EQ(LogitsKernel()
                  .draw(at::tensor(logits, at::kFloat).unsqueeze(0), request)[0][0]
                  .item<int32_t>(),
              token)
        << position;
  }
  return token;
}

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

TEST(Sampler, RefusesLogitsThatAreNotFinite) {
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    std::vector<float> logits(37);
    logits[20] = bad;
    EXPECT_EQ(sample_token(logits, {}, 0), -1);
  }
}

int32_t sample_by_sorting(const std::vector<float>& logits, const SamplingOptions& options,
                          int64_t position) {
  std::vector<int32_t> ranked(logits.size());
  std::iota(ranked.begin(), ranked.end(), 0);
  std::ranges::stable_sort(ranked, std::greater(), [&](int32_t token) { return logits[token]; });
  if (options.top_k > 0 && options.top_k < std::ssize(ranked)) ranked.resize(options.top_k);
  std::vector<double> sums;
  for (const int32_t token : ranked) {
    const double weight = std::exp((logits[token] - logits[ranked[0]]) / options.temperature);
    sums.push_back(weight + (sums.empty() ? 0 : sums.back()));
  }
  const double nucleus = *std::ranges::lower_bound(sums, options.top_p * sums.back());
  return ranked[std::ranges::upper_bound(sums, nucleus * uniform_at(position)) - sums.begin()];
}

TEST(Sampler, DrawsTheTokenThatAFullSortWould) {
  for (int64_t round = 0; round < 360; ++round) {
    std::vector<float> logits(1 + random_bits(1, round) % 700);
    const float spread = std::array{0.0F, 1e-6F, 1.0F, 30.0F}[round % 4];
    for (size_t i = 0; i < logits.size(); ++i) {
      logits[i] = spread * std::round(8 * random_normal(round, i)) / 8;  // with many ties
    }
    if (round % 7 == 0) logits.back() = -3e38F;
    const SamplingOptions options{.temperature = std::array{1.0, 1e-9, 0.6, 1e9, 2.0}[round % 5],
                                  .top_k = std::array{0, 40, 500}[round % 3],
                                  .top_p = std::array{1.0, 0.903, 1e-9}[round / 3 % 3]};
    ASSERT_EQ(sample_token(logits, options, round), sample_by_sorting(logits, options, round))
        << round;
  }
}

}  // namespace
}  // namespace conclave
