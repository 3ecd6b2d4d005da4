#pragma once

// y = x · sigmoid(logits), and its backward pass. Each warp handles one span.

#include "core/kernels/warp/pack.h"

namespace conclave::warp {

struct GateArgs {
  static constexpr int64_t span = 4 * column_span;

  int64_t size;
  Array x;
  Array logits;

  [[nodiscard]] CONCLAVE_PORTABLE Pack gates(int64_t at, int64_t count) const {
    return sigmoid(logits.load(at, count));
  }
};

struct GateForward : GateArgs {
  Array y;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    for_each_pack_in_span(warp, span, size, lanes, [&](int64_t at, int64_t count) {
      y.store(at, count, x.load(at, count) * gates(at, count));
    });
  }
};

struct GateBackward : GateArgs {
  Array d_y;  // it is overwritten with the gradient of x
  Array d_logits;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    for_each_pack_in_span(warp, span, size, lanes, [&](int64_t at, int64_t count) {
      const Pack gate = gates(at, count);
      const Pack d_x = d_y.load(at, count) * gate;
      const Pack whole = d_x * x.load(at, count);
      d_y.store(at, count, d_x);
      d_logits.store(at, count, whole - whole * gate);
    });
  }
};

}  // namespace conclave::warp
