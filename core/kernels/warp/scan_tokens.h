#pragma once

// What a recurrent layer does around its scan: the convolution, the way into chunks and back, and
// the gated norm.

#include "core/kernels/warp/scan_backward.h"

namespace conclave::warp {

CONCLAVE_PORTABLE Pack silu(const Pack& x) { return x * sigmoid(x); }

CONCLAVE_PORTABLE Pack silu_slope(const Pack& x) {
  const Pack open = sigmoid(x);
  return open + x * (open - open * open);
}

// Calls body(index, column, elements left), where there is one warp per index and span.
template <class Lanes, class Body>
CONCLAVE_PORTABLE void for_own_columns(int64_t warp, int64_t width, Lanes lanes, Body body) {
  const int64_t spans = ceil_div(width, column_span);
  for_each_pack_in_span(warp % spans, column_span, width, lanes,
                        [&](int64_t at, int64_t count) { body(warp / spans, at, count); });
}

// There is one warp per token and span.
struct Convolve : Scan {
  Array taps;     // [taps, C]
  Array bias;     // optional, as is the next
  Array history;  // RecurrentState's

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const int64_t width = shape.channels();
    for_own_columns(warp, width, lanes, [&](int64_t token, int64_t at, int64_t count) {
      const int32_t own = position(token);
      Pack sum = bias.exists() ? bias.load(at, count) : Pack{};
      for (int64_t tap = 0; tap < shape.taps; ++tap) {
        const int64_t back = shape.taps - 1 - tap;
        if (back > own && !history.exists()) continue;
        const Array row = back > own ? history.from((own + tap) * width)
                                     : projected.from((token - back) * shape.projected_width() +
                                                      shape.channels_column());
        sum = sum + row.load(at, count) * taps.load(tap * width + at, count);
      }
      channels.store(token * width + at, count, sum);
    });
  }
};

// `channels` now has their gradient. There is one warp per token and span.
struct ConvolveBackward : ScanGradients {
  Array taps;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const int64_t width = shape.channels();
    for_own_columns(warp, width, lanes, [&](int64_t token, int64_t at, int64_t count) {
      Pack sum{};
      for (int64_t ahead = 0; ahead < smaller(shape.taps, tokens - token); ++ahead) {
        if (position(token + ahead) < ahead) break;
        sum = sum + channels.load((token + ahead) * width + at, count) *
                        taps.load((shape.taps - 1 - ahead) * width + at, count);
      }
      d_projected.store(token * shape.projected_width() + shape.channels_column() + at, count, sum);
    });
  }
};

// There is one warp per row of `terms` and span.
struct ConvolutionTerms : Scan {
  Array terms;  // [N / 64, taps + 1, C]: of each tap's gradient, and then of the bias's

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const int64_t width = shape.channels();
    for_own_columns(warp, width, lanes, [&](int64_t row, int64_t at, int64_t count) {
      const int64_t first = row / (shape.taps + 1) * square;
      const int64_t back = shape.taps - 1 - row % (shape.taps + 1);
      Pack sum{};
      for (int64_t token = first; token < smaller(first + square, tokens); ++token) {
        if (position(token) < back) continue;
        const Pack upstream = channels.load(token * width + at, count);
        const int64_t input = (token - back) * shape.projected_width() + shape.channels_column();
        sum = sum + (back < 0 ? upstream : upstream * projected.load(input + at, count));
      }
      terms.store(row * width + at, count, sum);
    });
  }
};

// One head's query, key or value, for one token of a chunk. A team of 8 lanes works on it.
struct HeadRow {
  static constexpr int team = square / pack_size;
  static constexpr int rows_per_warp = 16;
  static constexpr int warps_per_head = square / rows_per_warp;

  int row;
  bool exists;  // or else it is padding
  int64_t token;
  int first_column;  // this lane's; its others follow at distances of 64
};

// Calls body(chunk, head, HeadRow) for this warp's rows. There are warps_per_head warps for each
// chunk and each of `heads`.
template <class Lanes, class Body>
CONCLAVE_PORTABLE void for_own_rows(const Scan& scan, int64_t warp, int64_t heads, Lanes lanes,
                                    Body body) {
  const auto index = static_cast<int32_t>(warp / HeadRow::warps_per_head);
  const int32_t number = index / static_cast<int32_t>(heads);
  const ScanChunk chunk = scan.chunk(number);
  if (chunk.tokens == 0) return;
  const int top = static_cast<int>(warp % HeadRow::warps_per_head) * HeadRow::rows_per_warp;
  CONCLAVE_NO_UNROLL
  for (int i = 0; i < HeadRow::rows_per_warp; i += Lanes::count / HeadRow::team) {
    const int row = top + i + lanes.index() / HeadRow::team;
    body(number, index % static_cast<int32_t>(heads),
         HeadRow{row, row < chunk.tokens, chunk.first_token + row,
                 lanes.index() % HeadRow::team * pack_size});
  }
}

// Of the 2G + H heads among the channels: the queries', the keys' and then the values'.
struct ChannelHead {
  CONCLAVE_PORTABLE ChannelHead(const Scan& scan, int index, const HeadRow& own) {
    const RecurrentShape& shape = scan.shape;
    const auto groups = static_cast<int>(shape.key_heads);
    is_query = index < groups;
    is_value = index >= 2 * groups;
    number = is_value ? index - 2 * groups : index % groups;
    size = static_cast<int>(is_value ? shape.value_dim : shape.key_dim);
    const int64_t first = is_value   ? shape.value_channel()
                          : is_query ? shape.query_channel()
                                     : shape.key_channel();
    channels = scan.channels.from(
        own.exists ? own.token * shape.channels() + first + int64_t{number} * size : 0);
    has_unit_length = shape.is_delta() && !is_value;
    scale = has_unit_length && is_query ? 1 / sqrtf(static_cast<float>(size)) : 1;
    if (!own.exists) size = 0;
  }

  [[nodiscard]] CONCLAVE_PORTABLE Pack input(int at) const { return channels.load(at, size - at); }

  template <class Lanes>
  [[nodiscard]] CONCLAVE_PORTABLE float inverse_length(const HeadRow& own, Lanes lanes) const {
    if (!has_unit_length) return 1;
    float squares = 0;
    for (int at = own.first_column; at < size; at += square) {
      const Pack x = silu(input(at));
      squares += sum_of(x * x);
    }
    return 1 / sqrtf(lanes.sum(squares, HeadRow::team) + unit_length_eps);
  }

  bool is_query;
  bool is_value;
  bool has_unit_length;
  int number;
  int size;
  float scale;
  Array channels;
};

// Q, K and V. See for_own_rows.
struct IntoChunks : Scan {
  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const int64_t heads = 2 * shape.key_heads + shape.heads;
    for_own_rows(*this, warp, heads, lanes, [&](int32_t number, int index, const HeadRow& own) {
      const ChannelHead head(*this, index, own);
      const Matrix target =
          head.is_value ? values(v, number * shape.heads + head.number)
                        : own_keys(head.is_query ? q : k, number * shape.key_heads + head.number);
      const float factor = head.scale * head.inverse_length(own, lanes);
      for (int at = own.first_column; at < target.stride; at += square)
        target.store(own.row, at, silu(head.input(at)) * factor);
    });
  }
};

// Replaces `channels` with their gradient. See for_own_rows.
struct IntoChunksBackward : ScanGradients {
  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const int64_t heads = 2 * shape.key_heads + shape.heads;
    for_own_rows(*this, warp, heads, lanes, [&](int32_t number, int index, const HeadRow& own) {
      const ChannelHead head(*this, index, own);
      const float inverse_length = head.inverse_length(own, lanes);
      float along = 0;
      if (head.has_unit_length) {
        for (int at = own.first_column; at < head.size; at += square)
          along += sum_of(upstream(number, head, own.row, at) * silu(head.input(at)));
        along = lanes.sum(along, HeadRow::team) * inverse_length * inverse_length;
      }
      for (int at = own.first_column; at < head.size; at += square) {
        const Pack x = head.input(at);
        const Pack across = upstream(number, head, own.row, at) - silu(x) * along;
        head.channels.store(at, head.size - at,
                            across * silu_slope(x) * (head.scale * inverse_length));
      }
    });
  }

 private:
  [[nodiscard]] CONCLAVE_PORTABLE Pack upstream(int32_t number, const ChannelHead& head, int row,
                                                int at) const {
    if (head.is_value) {
      const int64_t unit = number * shape.heads + head.number;
      const Pack own = values(d_r, unit).load(row, at) * scalar(Scalar::strength, unit)[row];
      return skip ? own + values(d_o, unit).load(row, at) * skip[head.number] : own;
    }
    const int each = static_cast<int>(shape.heads) / static_cast<int>(shape.key_heads);
    const int64_t first = (number * shape.key_heads + head.number) * each;
    Pack sum{};
    CONCLAVE_NO_UNROLL
    for (int i = 0; i < each; ++i)
      sum = sum + own_keys(head.is_query ? d_q : d_k, first + i).load(row, at);
    return sum;
  }
};

// `mixed` now has O's gradient, which this puts into chunks. See for_own_rows.
struct GradientIntoChunks : ScanGradients {
  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    for_own_rows(
        *this, warp, shape.heads, lanes, [&](int32_t number, int head, const HeadRow& own) {
          const int64_t unit = number * shape.heads + head;
          const int64_t first = (own.token * shape.heads + head) * shape.value_dim;
          for (int at = own.first_column; at < value_stride; at += square) {
            const Pack found = own.exists ? mixed.load(first + at, shape.value_dim - at) : Pack{};
            values(d_o, unit).store(own.row, at, found);
            values(faded_d_o, unit)
                .store(own.row, at, found * scalar(Scalar::from_start, unit)[own.row]);
          }
        });
  }
};

// Both of the gated norm's kernels have one warp per token and group.
struct GatedNormArgs {
  RecurrentShape shape;
  Array projected;
  Array mixed;
  Array weight;
  float eps;

  // Where a group begins in `mixed`, in `projected` and in the weight.
  struct Group {
    int64_t size, first, first_gate, first_weight;
  };

  [[nodiscard]] CONCLAVE_PORTABLE Group group(int64_t warp) const {
    const int64_t size = shape.norm_group();
    const int64_t groups = shape.is_delta() ? shape.heads : shape.key_heads;
    const int64_t column = warp % groups * size;
    return {size, warp * size,
            warp / groups * shape.projected_width() + shape.gate_column() + column,
            shape.is_delta() ? 0 : column};
  }

  [[nodiscard]] CONCLAVE_PORTABLE Pack logits(const Group& own, int64_t at, int64_t count) const {
    return projected.load(own.first_gate + at, count);
  }

  // What is normalised.
  [[nodiscard]] CONCLAVE_PORTABLE Pack input(const Group& own, int64_t at, int64_t count) const {
    const Pack o = mixed.load(own.first + at, count);
    return shape.is_delta() ? o : o * silu(logits(own, at, count));
  }

  // What multiplies the result.
  [[nodiscard]] CONCLAVE_PORTABLE Pack factors(const Group& own, int64_t at, int64_t count) const {
    const Pack gamma = weight.load(own.first_weight + at, count);
    return shape.is_delta() ? gamma * silu(logits(own, at, count)) : gamma;
  }

  template <class Lanes>
  [[nodiscard]] CONCLAVE_PORTABLE float inverse_rms(const Group& own, Lanes lanes) const {
    float squares = 0;
    for_each_pack(own.size, lanes, [&](int64_t at, int64_t count) {
      const Pack x = input(own, at, count);
      squares += sum_of(x * x);
    });
    return 1 / sqrtf(lanes.sum(squares) / static_cast<float>(own.size) + eps);
  }
};

struct GatedNorm : GatedNormArgs {
  Array y;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const Group own = group(warp);
    const float scale = inverse_rms(own, lanes);
    for_each_pack(own.size, lanes, [&](int64_t at, int64_t count) {
      y.store(own.first + at, count, input(own, at, count) * factors(own, at, count) * scale);
    });
  }
};

// Replaces `mixed` with its gradient.
struct GatedNormBackward : GatedNormArgs {
  Array d_y;
  Array d_projected;
  Array terms;  // optional, and like `mixed`: of the weight's gradient

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const Group own = group(warp);
    const float scale = inverse_rms(own, lanes);
    float along = 0;
    for_each_pack(own.size, lanes, [&](int64_t at, int64_t count) {
      along +=
          sum_of(d_y.load(own.first + at, count) * factors(own, at, count) * input(own, at, count));
    });
    along = lanes.sum(along) * scale / static_cast<float>(own.size);
    for_each_pack(own.size, lanes, [&](int64_t at, int64_t count) {
      const Pack upstream = d_y.load(own.first + at, count);
      const Pack normed = input(own, at, count) * scale;
      const Pack d_x = (upstream * factors(own, at, count) - normed * along) * scale;
      const Pack z = logits(own, at, count);
      const Pack d_factors = upstream * normed;
      const bool is_delta = shape.is_delta();
      if (terms.exists())
        terms.store(own.first + at, count, is_delta ? d_factors * silu(z) : d_factors);
      const Pack d_gates =
          is_delta ? d_factors * weight.load(at, count) : d_x * mixed.load(own.first + at, count);
      d_projected.store(own.first_gate + at, count, d_gates * silu_slope(z));
      mixed.store(own.first + at, count, is_delta ? d_x : d_x * silu(z));
    });
  }
};

}  // namespace conclave::warp
