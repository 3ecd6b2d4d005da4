#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace conclave {

// What the user says of the hardware. Empty names stand for this host's.
struct MachineOptions {
  int64_t ranks = 1;
  std::optional<int64_t> ranks_per_host;
  std::string gpu;
  std::optional<double> gpu_gibibytes;
  std::string link;
  std::vector<std::string> rates;  // files of `bench` output
};

}  // namespace conclave
