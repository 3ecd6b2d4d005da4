#pragma once

// Fits loss = E + A / (parameters^alpha · experts^gamma) + B / tokens^beta by the third approach of
// Hoffmann et al. (2022): a Huber loss on the logarithm, from many starts.

#include <array>
#include <functional>

#include "launch/experiments/observations.h"

namespace conclave {

struct ScalingLaw {
  double e;
  double a;
  double b;
  double alpha;
  double beta;
  double gamma;  // 0 unless the number of experts varies

  // A run's loss.
  [[nodiscard]] double operator()(const Observation& run) const;

  // The run with the lowest loss for a budget. It has the experts of `like`, and its FLOPs for each
  // parameter and token.
  [[nodiscard]] Observation best_run(double flops, const Observation& like) const;
};

constexpr std::array<std::pair<const char*, double ScalingLaw::*>, 6> law_coefficients{
    {{"E", &ScalingLaw::e},
     {"A", &ScalingLaw::a},
     {"B", &ScalingLaw::b},
     {"alpha", &ScalingLaw::alpha},
     {"beta", &ScalingLaw::beta},
     {"gamma", &ScalingLaw::gamma}}};

struct LawFit {
  // Runs that cannot support a fit are an InputError that says what they lack.
  explicit LawFit(const std::vector<Observation>& given);

  // The names and members of the coefficients that were fitted.
  [[nodiscard]] auto coefficients() const {
    return std::span(law_coefficients).first(varies_experts ? 6 : 5);
  }
  // The range that holds a quantity in 95% of the bootstrap's fits.
  [[nodiscard]] std::array<double, 2> interval(
      const std::function<double(const ScalingLaw&)>& quantity) const;
  // For each number of experts, the run with the most FLOPs.
  [[nodiscard]] std::vector<Observation> largest_by_experts() const;
  [[nodiscard]] std::string formula() const;

  std::vector<Observation> runs;
  bool varies_experts = false;
  ScalingLaw law{};
  std::vector<ScalingLaw> resampled;
  // The tenth of the runs with the most FLOPs, and a fit to the others. Empty if those are too few.
  std::vector<Observation> held_out;
  ScalingLaw without_held_out{};
  std::vector<std::string> warnings;
};

}  // namespace conclave
