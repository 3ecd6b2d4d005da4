#pragma once

// What `plan` knows of the hardware: from this host, from names, and from the output of `bench`.

#include <optional>

#include "core/util/json.h"
#include "launch/commands/commands.h"
#include "parallel/estimate/step_time.h"

namespace conclave {

struct Machine {
  bool has_gpus = false;
  bool bf16 = false;
  int64_t device_bytes = 0;  // a GPU's, or on CPUs the host's
  int64_t ranks_per_host = 1;
  std::optional<ComputeRates> compute;
  std::optional<LinkRate> within_host;
  std::optional<LinkRate> between_hosts;
  std::vector<std::string> sources;  // of those rates, for the reader
};

// Measured rates take the place of a named GPU's or link's.
Machine describe_machine(const PlanOptions& options, const Config& config);

// As `bench step` prints them.
Json describe_rates(const ComputeRates& rates);

}  // namespace conclave
