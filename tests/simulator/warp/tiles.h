#pragma once

#include "core/kernels/tile/product.h"
#include "tests/simulator/warp/warp.h"

namespace conclave::simulator {

// A warp kernel whose warp number `block` does the work of that thread block of a tiled product.
struct TileKernel {
  tile::Product product;
  int blocks;
  bool is_sm90;
  float planted_error;  // added to the first element of every tile

  void operator()(int64_t block, Lanes lanes) const;
};

Entry tile_entry();

}  // namespace conclave::simulator
