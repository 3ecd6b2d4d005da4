#pragma once

// The sizes and final losses of finished runs, which a scaling law is fitted to.

#include "launch/experiments/run_record.h"

namespace conclave {

constexpr int64_t most_observations = 10'000;

struct Observation {
  double parameters;
  double tokens;
  double loss;
  double experts = 0;  // 0: not given
  double flops = 0;    // of the whole run
  std::string label;   // the same for runs that differ only in their seed
};

// Reads a CSV file, or a sweep's folder. Adds a line to `warnings` if any run is left out.
std::vector<Observation> read_observations(const Path& path, std::vector<std::string>& warnings);

// The runs that have been validated at their last step.
std::vector<Observation> observations_of(const std::vector<Variant>& variants);

// Where runs of one size and length have several labels, as in a search for the learning rate,
// keeps those of the label with the lowest mean loss.
std::vector<Observation> keep_best_settings(const std::vector<Observation>& all);

}  // namespace conclave
