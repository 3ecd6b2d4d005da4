#pragma once

// Deliberately faulty kernels, each of which breaks one rule of a GPU, to test the simulator.

#include <cstdint>

namespace conclave::simulator {

enum class Planted : std::uint8_t {
  nothing,  // adds 1 to the first 32 elements
  misaligned_vector,
  other_reductions,
  early_exit,
  uneven_team,
};

void launch_planted(Planted fault, float* data, int64_t warps = 1);

void launch_with_large_arguments();

}  // namespace conclave::simulator
