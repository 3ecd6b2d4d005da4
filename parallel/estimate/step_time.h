#pragma once

// A step's time as amounts of work over rates. `bench step` finds the rates by the same model.

#include "core/kernels/support/trace.h"
#include "parallel/estimate/rank_share.h"

namespace conclave {

// How much of each kind of work one rank does per second.
struct ComputeRates {
  double attention_flops;
  double expert_flops;
  double head_flops;
  double router_flops;
  double activations;  // elements of the residual stream, through one layer's norms and moves
  double memory_bytes;
};

constexpr std::array<std::pair<const char*, double ComputeRates::*>, 6> rate_names{
    {{"attention_flops", &ComputeRates::attention_flops},
     {"expert_flops", &ComputeRates::expert_flops},
     {"head_flops", &ComputeRates::head_flops},
     {"router_flops", &ComputeRates::router_flops},
     {"activations", &ComputeRates::activations},
     {"memory_bytes", &ComputeRates::memory_bytes}}};

// Derives the rates from the measured `seconds` of each phase of one step.
ComputeRates find_rates(const Config& config, const JobShape& job,
                        const std::array<double, phase_names.size()>& seconds);

struct LinkRate {
  double bytes_per_second;  // that one rank sends
  double latency_seconds;
};

struct Rates {
  ComputeRates compute;
  LinkRate within_host;
  LinkRate between_hosts;
};

// Typical rates, which serve only to put layouts in order where none have been given.
Rates nominal_rates(bool on_gpu);

struct StepTime {
  double compute;
  double communication;
  double total;  // their sum and the pipeline's bubble, less what overlap hides
};

StepTime estimate_step_time(const Config& config, const JobShape& job,
                            const std::vector<RankShare>& stages, const Rates& rates);

}  // namespace conclave
