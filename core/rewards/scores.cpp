#include "core/rewards/scores.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

namespace conclave {
namespace {

double mean_of(std::span<const double> values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

// NaN for a single value.
double deviation_of(std::span<const double> values) {
  const double mean = mean_of(values);
  double squares = 0;
  for (const double value : values) squares += (value - mean) * (value - mean);
  return std::sqrt(squares / static_cast<double>(values.size() - 1));
}

double error_of(std::span<const double> values) {
  return deviation_of(values) / std::sqrt(static_cast<double>(values.size()));
}

// With t = √freedom · tan θ, the density of θ goes with cos^(freedom − 1).
double student_975(int64_t freedom) {
  constexpr int steps = 100'000;
  const double root = std::sqrt(static_cast<double>(freedom));
  const double step = std::min(std::numbers::pi / 2, 10 / root) / steps;
  std::vector<double> sums(steps);
  for (int i = 0; i < steps; ++i) sums[i] = std::pow(std::cos((i + 0.5) * step), freedom - 1);
  std::partial_sum(sums.begin(), sums.end(), sums.begin());
  const auto within = std::ranges::lower_bound(sums, 0.95 * sums.back()) - sums.begin();
  return root * std::tan((static_cast<double>(within) + 0.5) * step);
}

// The chance that k of the samples, drawn without replacement, include one that passes.
double pass_at(int64_t k, int64_t samples, int64_t passed) {
  double none = 1;
  for (int64_t i = 0; i < k; ++i)
    none *= static_cast<double>(std::max<int64_t>(0, samples - passed - i)) /
            static_cast<double>(samples - i);
  return 1 - none;
}

}  // namespace

std::vector<double> Scores::row_means() const {
  std::vector<double> means;
  for (size_t first = 0; first < rewards.size(); first += samples)
    means.push_back(mean_of(std::span(rewards).subspan(first, samples)));
  return means;
}

Json Scores::describe(double full_marks) const {
  const std::vector<double> means = row_means();
  Json result = {{"score", mean_of(means)},
                 {"standard_error", means.size() > 1 ? Json(error_of(means)) : Json()},
                 {"rows", means.size()},
                 {"samples", samples}};
  for (int64_t power = 1; samples > 1 && power < 2 * samples; power *= 2) {
    const int64_t k = std::min(power, samples);
    std::vector<double> chances;
    for (auto first = rewards.begin(); first != rewards.end(); first += samples) {
      const auto passes = [&](double reward) { return reward >= full_marks; };
      chances.push_back(pass_at(k, samples, std::count_if(first, first + samples, passes)));
    }
    result["pass_at"][std::to_string(k)] = mean_of(chances);
  }
  return result;
}

Json paired_difference(const Scores& ours, const Scores& theirs) {
  std::vector<double> differences = ours.row_means();
  std::ranges::transform(differences, theirs.row_means(), differences.begin(), std::minus());
  const double mean = mean_of(differences);
  if (differences.size() < 2) return {{"mean", mean}, {"standard_error", {}}, {"interval", {}}};
  const double error = error_of(differences);
  const double reach = student_975(std::ssize(differences) - 1) * error;
  return {{"mean", mean}, {"standard_error", error}, {"interval", {mean - reach, mean + reach}}};
}

std::vector<double> advantages_in(std::span<const double> group) {
  std::vector<double> advantages(group.size());
  if (std::ranges::count(group, group[0]) == std::ssize(group)) return advantages;
  const double mean = mean_of(group);
  const double scale = deviation_of(group) + 1e-4;
  std::ranges::transform(group, advantages.begin(),
                         [&](double reward) { return (reward - mean) / scale; });
  return advantages;
}

}  // namespace conclave
