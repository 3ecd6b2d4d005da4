#pragma once

#include "launch/plan/machine.h"
#include "parallel/estimate/search.h"

namespace conclave {

// The best layout on the fewest ranks where any fits.
struct SmallestJob {
  Candidate layout;
  int64_t batch_size;
};

// The least loss of precision, by LoRA and a quantised base, with which a layout fits.
struct LighterJob {
  Config config;
  Candidate layout;
};

// What `plan` has found.
struct Plan {
  Config config;             // as it was given
  std::string loads_from{};  // the run whose experts' loads it takes, if any
  bool is_model;             // a published model or a run, with no configuration file
  bool has_length;           // whether the run's length was given
  Machine machine;
  Candidate chosen;
  std::vector<Candidate> layouts;           // the chosen one with each size of expert group
  Candidate recommended;                    // the best of those
  std::vector<Candidate> candidates;        // the best that fit, with whatever settings
  std::optional<SmallestJob> smallest_job;  // this and the next are for when none fits
  std::optional<LighterJob> lighter_job;
};

Json plan_as_json(const Plan& plan);
std::string plan_as_text(const Plan& plan);

}  // namespace conclave
