#pragma once

// A step's time as amounts of work over rates. `bench step` finds the rates by the same model.

#include "core/kernels/support/trace.h"
#include "parallel/estimate/footprint.h"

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

// Derives the rates from the measured `seconds` of each phase of one step.
ComputeRates find_rates(const Config& config, const JobShape& job,
                        const std::array<double, phase_names.size()>& seconds);

struct LinkRate {
  double bytes_per_second;  // that one rank sends
  double latency_seconds;
};

struct StepTime {
  double compute;
  double communication;
  double total;  // less than their sum, by what overlap hides
};

StepTime estimate_step_time(const Config& config, const JobShape& job, const ComputeRates& rates,
                            const LinkRate& within_host, const LinkRate& between_hosts);

}  // namespace conclave
