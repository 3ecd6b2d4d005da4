#include "core/kernels/cpu/sampler.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace conclave::cpu {
namespace {

// The tokens from the most likely down, with ties in order of id. They are only counted into bands
// of logits, and a query sorts the one band that has its answer.
class Ranking {
 public:
  // A token, and the number and the weight of all that rank no lower.
  struct Prefix {
    int32_t token = 0;
    int64_t count = 0;
    double weight = 0;
  };

  Ranking(std::span<const float> logits, float lowest, float highest, double temperature)
      : logits_(logits), band_of_(logits.size()), shares_(logits.size()) {
    // Lower tokens have less than 2⁻⁴⁶ of the first one's weight, and share the last band.
    const double range = std::clamp(double{highest} - lowest, 1e-30, 1e-30 + 32 * temperature);
    const auto bands_per_logit = static_cast<float>(last_band / range);
    band_fall_ = static_cast<float>(std::min(range / temperature, 32.0) / last_band);
    // A band is so narrow that four terms give exp to fp32's precision.
#pragma omp simd
    for (size_t token = 0; token < logits.size(); ++token) {
      const float depth = std::min((highest - logits[token]) * bands_per_logit, float{last_band});
      band_of_[token] = static_cast<int32_t>(depth);
      const float x = (static_cast<float>(band_of_[token]) - depth) * band_fall_;
      shares_[token] = 1 + x * (1 + x * (0.5F + x * (1.0F / 6)));
    }
    for (size_t token = 0; token < logits.size(); ++token) {
      Prefix& band = bands_[band_of_[token]];
      ++band.count;
      band.weight += shares_[token];
    }
    for (int band = 1; band <= last_band; ++band) {
      bands_[band].count += bands_[band - 1].count;
      bands_[band].weight = bands_[band - 1].weight + bands_[band].weight * top_of(band);
    }
  }

  [[nodiscard]] double total_weight() const { return bands_.back().weight; }

  // The shortest prefix for which `is_enough`, which must hold for all tokens together.
  template <class Condition>
  [[nodiscard]] Prefix shortest(Condition is_enough) const {
    const auto band = static_cast<int>(std::ranges::find_if(bands_, is_enough) - bands_.begin());
    std::vector<int32_t> members;
    for (int32_t token = 0; token < std::ssize(band_of_); ++token) {
      if (band_of_[token] == band) members.push_back(token);
    }
    std::ranges::stable_sort(members, std::greater(),
                             [&](int32_t token) { return logits_[token]; });
    Prefix prefix = band > 0 ? bands_[band - 1] : Prefix{};
    for (const int32_t token : members) {
      prefix = {token, prefix.count + 1, prefix.weight + shares_[token] * top_of(band)};
      if (is_enough(prefix)) break;
    }
    // The band's own sum was taken in another order, and no prefix may weigh more.
    prefix.weight = std::min(prefix.weight, bands_[band].weight);
    return prefix;
  }

 private:
  static constexpr int last_band = 2047;

  // The weight of a token at the top of a band. The most likely token's is 1.
  [[nodiscard]] double top_of(int band) const { return std::exp(-double{band_fall_} * band); }

  std::span<const float> logits_;
  float band_fall_;  // of the weights' logarithm, from one band to the next
  std::vector<int32_t> band_of_;
  std::vector<float> shares_;  // each token's weight, over that of its band's top
  std::vector<Prefix> bands_ = std::vector<Prefix>(last_band + 1);  // each up to its band's end
};

}  // namespace

int32_t sample_token(std::span<const float> logits, const SamplingOptions& options, float uniform) {
  float lowest = logits[0];
  float highest = logits[0];
  float zero = 0;  // unless a logit is not finite
#pragma omp simd reduction(min : lowest) reduction(max : highest) reduction(+ : zero)
  for (size_t token = 0; token < logits.size(); ++token) {  // NOLINT(modernize-loop-convert)
    lowest = logits[token] < lowest ? logits[token] : lowest;
    highest = logits[token] > highest ? logits[token] : highest;
    zero += logits[token] * 0;
  }
  if (zero != 0) return -1;
  if (options.temperature == 0 || options.top_k == 1)
    return static_cast<int32_t>(std::ranges::find(logits, highest) - logits.begin());

  using Prefix = Ranking::Prefix;
  const Ranking ranking(logits, lowest, highest, options.temperature);
  double kept = ranking.total_weight();
  if (options.top_k > 0 && options.top_k < std::ssize(logits)) {
    kept = ranking.shortest([&](const Prefix& top) { return top.count >= options.top_k; }).weight;
  }
  if (options.top_p < 1) {
    kept = ranking.shortest([&](const Prefix& top) { return top.weight >= options.top_p * kept; })
               .weight;
  }
  const double drawn = kept * uniform;
  return ranking.shortest([&](const Prefix& top) { return top.weight > drawn; }).token;
}

}  // namespace conclave::cpu
