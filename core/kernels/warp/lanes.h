#pragma once

// A warp kernel is a plain struct of arguments, called as kernel(warp_index, lanes). `lanes` is the
// group of threads that run that call together: a CUDA warp of 32, or one CPU thread. It offers
//   Lanes::count, lanes.index()     the number of lanes, and this lane's index
//   lanes.sum(x), lanes.max(x)      reductions, whose result every lane gets
//   lanes.sum(x, team)              a sum within each run of `team` lanes, a power of two
//   lanes.sync()                    a barrier, after which each lane sees the others' writes
//   lanes.multiply(a, b, c)         only on a GPU: c += a·bᵀ, as in matrix_product.h
// All lanes must reach the same calls in the same order. Warps share nothing, and use no atomics.

#include <cstdint>

#include "core/util/portable.h"

namespace conclave::warp {

// The `lanes` of a warp that is a single CPU thread.
struct SingleLane {
  static constexpr int count = 1;
  static int index() { return 0; }
  static void sync() {}

  template <class Value>
  static Value sum(Value value, int /*team*/ = 1) {
    return value;
  }

  template <class Value>
  static Value max(Value value) {
    return value;
  }
};

}  // namespace conclave::warp
