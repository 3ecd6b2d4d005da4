#pragma once

#include "core/elements/blocks.h"
#include "core/kernels/warp/pack.h"

namespace conclave::warp {

// Decodes rows of a quantised matrix. There is one warp per target row and span.
struct DecodeRows {
  static constexpr int64_t span = 4 * column_span;

  ElementType format;
  int64_t width;
  const void* blocks;
  const int32_t* indices;  // the row for each of the target's, or null for the first rows in order
  Array target;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const int64_t spans = ceil_div(width, span);
    const int64_t row = warp / spans;
    const int64_t source = indices ? indices[row] : row;
    with_block(format, [&](auto tag) {
      using Block = decltype(tag)::Type;
      const Block* own = static_cast<const Block*>(blocks) + source * (width / Block::size);
      for_each_pack_in_span(warp % spans, span, width, lanes, [&](int64_t at, int64_t count) {
        Pack values;
        decode_run<pack_size>(own[at / Block::size], static_cast<int>(at % Block::size),
                              values.values);
        target.store(row * width + at, count, values);
      });
    });
  }
};

}  // namespace conclave::warp
