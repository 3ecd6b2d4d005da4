#include "core/model/sampler.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "core/util/error.h"
#include "core/util/random.h"

namespace conclave {

int32_t sample_token(std::span<const float> logits, const SamplingOptions& options,
                     int64_t position) {
  if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) {
    fail("the model's output is not finite");
  }
  int64_t kept =
      options.top_k > 0 ? std::min(options.top_k, std::ssize(logits)) : std::ssize(logits);
  if (options.temperature == 0) kept = 1;
  std::vector<int32_t> ranked(logits.size());
  std::iota(ranked.begin(), ranked.end(), 0);
  std::partial_sort(ranked.begin(), ranked.begin() + kept, ranked.end(), [&](int32_t a, int32_t b) {
    return logits[a] != logits[b] ? logits[a] > logits[b] : a < b;
  });
  if (kept == 1) return ranked[0];

  std::vector<double> cumulative(kept);
  double sum = 0;
  for (int64_t i = 0; i < kept; ++i) {
    sum += std::exp((logits[ranked[i]] - logits[ranked[0]]) / options.temperature);
    cumulative[i] = sum;
  }
  const double nucleus = *std::ranges::lower_bound(cumulative, options.top_p * sum);
  const uint64_t bits = random_bits(random_key(options.seed, RandomUse::sampling), position);
  return ranked[std::ranges::upper_bound(cumulative, nucleus * to_uniform(bits)) -
                cumulative.begin()];
}

}  // namespace conclave
