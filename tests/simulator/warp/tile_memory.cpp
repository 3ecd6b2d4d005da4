#include "tests/simulator/warp/tile_memory.h"

#include <cstring>

namespace conclave::simulator {
namespace {

using tile::tile_columns;
using tile::tile_rows;

float widened(tile::Bf16 bits) { return same_bits<float>(static_cast<uint32_t>(bits) << 16); }

}  // namespace

void TileMemory::begin_tile() {
  std::memset(sums, 0, sizeof sums);
  std::memset(a, 0xff, sizeof a);
  std::memset(b, 0xff, sizeof b);
}

void TileMemory::multiply(int depth, bool a_is_k_major, bool b_is_k_major, int rows, int columns) {
  for (int k = 0; k < depth; ++k) {
    float right[tile_columns];
    int not_finite = 0;
    for (int n = 0; n < columns; ++n) {
      right[n] = widened(b[b_is_k_major ? n * depth + k : k * tile_columns + n]);
      not_finite |= std::isfinite(right[n]) ? 0 : 1;
    }
    for (int m = 0; m < rows; ++m) {
      const float left = widened(a[a_is_k_major ? m * depth + k : k * tile_rows + m]);
      if (left == 0 && not_finite == 0) continue;  // most of a small test's tile is padding
      for (int n = 0; n < columns; ++n) sums[m][n] += left * right[n];
    }
  }
  std::memset(a, 0xff, sizeof *a * rows * depth);
  std::memset(b, 0xff, sizeof *b * columns * depth);
}

void TileMemory::stage() {
  for (int m = 0; m < tile_rows; ++m) {
    for (int n = 0; n < tile_columns; ++n) {
      staged[m * tile::staged_stride + n] =
          static_cast<tile::Bf16>(warp::to_bf16_pair(sums[m][n], 0));
    }
  }
}

}  // namespace conclave::simulator
