#pragma once

// A tiled product is a grouped bf16 GEMM, C = A·Bᵀ, with its own way to find A and B and to use C.
// This folder has all of its indexing and arithmetic but the multiplication, and compiles for the
// host too. cuda/tiles_sm80.cu and cuda/tiles_sm90.cu multiply, with CUTLASS, and the simulated GPU
// does with plain loops. A product is a struct, derived from Groups, that has:
//
//   a_is_k_major, b_is_k_major   whether the operand's rows in memory run along the depth, K
//   grid(slots)                  how many tiles of C a group of that many slots has
//   a(tile), b(tile)             where the tile's operands start
//   depth(tile)                  K, which is at least 1
//   takes_adapter                whether K may go on into a LoRA adapter; see RowProduct
//   prefetch(tile, thread, f)    calls f(address) for what the epilogue will read, for 256 threads
//   is_staged                    which of these two epilogues it has:
//   finish(tile, row, c, lanes)  a warp takes 16 rows of the tile, in bf16 in shared memory
//   add<count>(tile, pair)       a thread takes `count` of its fp32 accumulators' Pairs
//
// Every bf16 matrix is contiguous, and its rows are padded with zeros to multiples of 16 bytes. No
// atomics are used, and the order of each sum depends only on K, so results do not depend on the
// number of blocks.

#include "core/kernels/warp/pack.h"

namespace conclave::tile {

using Bf16 = uint16_t;
using warp::Array;
using warp::Pack;
using warp::pack_size;

constexpr int tile_rows = 128;
constexpr int tile_columns = 256;  // a Pack for each lane of a warp
constexpr int rows_per_warp = 16;
constexpr int epilogue_threads = tile_rows / rows_per_warp * 32;
constexpr int staged_stride = tile_columns + 8;  // padded against bank conflicts

// The rows of A, called slots, are sorted into consecutive groups, one for each expert.
struct Groups {
  const int32_t* ends;  // one past each group's last slot; null for a single group of all slots
  int32_t groups;
  int32_t slots;
};

struct Grid {
  int32_t rows;
  int32_t columns;
};

struct Tile {
  int32_t group;
  int32_t begin;  // the group's slots
  int32_t end;
  int32_t row;  // the tile's position in its group's grid
  int32_t column;
};

// Two neighbouring fp32 elements of a tile. `column` is even.
struct Pair {
  int row;
  int column;
  float first;
  float second;
};

CONCLAVE_PORTABLE int32_t count_of(int32_t size, int32_t each) { return (size + each - 1) / each; }

// The distance between the rows of a matrix of this width.
CONCLAVE_PORTABLE int32_t padded(int32_t width) { return (width + pack_size - 1) & -pack_size; }

// Numbers the tiles of all groups, whose sizes only the device knows. Each block takes every n-th
// tile, and so walks through the groups once.
class TileWalk {
 public:
  // Returns false if there is no such tile. `index` must not be less than in the last call.
  template <class Product>
  CONCLAVE_PORTABLE bool find(const Product& product, int32_t index, Tile& tile) {
    // Tiles go down a band of rows first, so that those in flight share operands in the L2 cache.
    constexpr int32_t band_rows = 16;
    for (; group_ < product.groups; ++group_) {
      const int32_t end = product.ends ? product.ends[group_] : product.slots;
      const Grid grid = product.grid(end - begin_);
      if (const int32_t own = index - first_; own < grid.rows * grid.columns) {
        const int32_t top = own / (band_rows * grid.columns) * band_rows;
        const int32_t height = grid.rows - top < band_rows ? grid.rows - top : band_rows;
        const int32_t within = own - top * grid.columns;
        tile = {group_, begin_, end, top + within % height, within / height};
        return true;
      }
      first_ += grid.rows * grid.columns;
      begin_ = end;
    }
    return false;
  }

 private:
  int32_t group_ = 0;
  int32_t begin_ = 0;  // the group's first slot
  int32_t first_ = 0;  // the number of its first tile
};

// A tile's operand: a row-major matrix from one row and column on. What lies past `end_row`, or
// past the end of a row, reads as zero.
struct Window {
  const Bf16* data;
  int32_t width;
  int32_t first_row;
  int32_t end_row;
  int32_t first_column;
  const int32_t* gather = nullptr;  // if set, row i is row gather[i] of `data`
  // If set, the second half of the tile's rows repeats the first half, this many rows further on.
  int32_t second_half = 0;
};

// A LoRA adapter's term in a RowProduct, which makes K longer by the rank.
struct AdapterTerm {
  const Bf16* narrow = nullptr;   // beside A: [slots, rank]
  const Bf16* weights = nullptr;  // beside B, and stored like it
  int32_t rank = 0;               // 0 without an adapter
};

// A product whose C has a row for each slot: C[slot] = A[slot]·B[group]ᵀ, plus any adapter's term.
struct RowProduct : Groups {
  static constexpr bool a_is_k_major = true;
  static constexpr bool is_staged = true;
  static constexpr bool takes_adapter = true;

  const Bf16* rows;       // A: [any, in]
  const int32_t* gather;  // the row of A for each slot, or null if A is sorted already
  const Bf16* weights;    // B: a matrix for each group
  int32_t in;
  int32_t out;  // the columns of C
  AdapterTerm adapter{};

  [[nodiscard]] CONCLAVE_PORTABLE Grid grid(int32_t size) const {
    return {count_of(size, tile_rows), count_of(out, tile_columns)};
  }

  [[nodiscard]] CONCLAVE_PORTABLE int32_t depth(const Tile& /*tile*/) const { return in; }

  [[nodiscard]] CONCLAVE_PORTABLE Window a(const Tile& tile) const {
    return {rows, padded(in), first_slot(tile), tile.end, 0, gather};
  }

  template <class Fetch>
  CONCLAVE_PORTABLE void prefetch(const Tile& /*tile*/, int /*thread*/, Fetch /*fetch*/) const {}

  [[nodiscard]] CONCLAVE_PORTABLE static int32_t first_slot(const Tile& tile) {
    return tile.begin + tile.row * tile_rows;
  }

  // B for weights that are stored as [groups, out, in] if `is_k_major`, or else [groups, in, out].
  [[nodiscard]] CONCLAVE_PORTABLE Window weights_of(const Tile& tile, bool is_k_major) const {
    const int32_t height = is_k_major ? out : in;
    const int32_t width = padded(is_k_major ? in : out);
    const Bf16* own = weights + int64_t{tile.group} * height * width;
    const int32_t first = tile.column * tile_columns;
    return {own, width, is_k_major ? first : 0, height, is_k_major ? 0 : first};
  }
};

// Epilogues take this many rows at once, so that their loads from global memory overlap.
constexpr int batch_rows = 4;

}  // namespace conclave::tile
