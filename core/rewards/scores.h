#pragma once

#include <span>

#include "core/util/json.h"

namespace conclave {

// The rewards of some rows, each with equally many samples.
struct Scores {
  [[nodiscard]] std::vector<double> row_means() const;
  // score, standard_error, rows, samples and, for several, pass_at. Errors are over the rows, whose
  // samples are not independent. A sample passes if its reward is at least `full_marks`.
  [[nodiscard]] Json describe(double full_marks) const;

  int64_t samples = 1;
  std::vector<double> rewards;  // by row, and then by sample
};

// The mean of the rows' differences, with its standard_error and its 95% interval by Student's t.
Json paired_difference(const Scores& ours, const Scores& theirs);

// GRPO's: (reward − mean) / (the sample standard deviation + 1e-4), and 0 if all are equal.
std::vector<double> advantages_in(std::span<const double> group);

}  // namespace conclave
