#pragma once

#include "core/kernels/tile/tile.h"

namespace conclave::simulator {

// What a thread block of a tiled product keeps in shared memory and in its accumulators.
struct TileMemory {
  static constexpr int most_depth = 64;

  // One step of each operand: [m or n][k] if it is K-major, and otherwise [k][m or n].
  alignas(16) tile::Bf16 a[tile::tile_rows * most_depth];
  alignas(16) tile::Bf16 b[tile::tile_columns * most_depth];
  float sums[tile::tile_rows][tile::tile_columns];
  alignas(16) tile::Bf16 staged[tile::tile_rows * tile::staged_stride];

  // Zeroes the sums, and fills the operands with NaN, so that a chunk that is not loaded shows.
  void begin_tile();
  // Stands for the tensor cores. It then fills the operands with NaN again.
  void multiply(int depth, bool a_is_k_major, bool b_is_k_major, int rows = tile::tile_rows,
                int columns = tile::tile_columns);
  // Rounds the sums into `staged`.
  void stage();
};

// The running kernel's. Its accesses to this are neither checked nor counted.
TileMemory& tile_memory();

}  // namespace conclave::simulator
