#pragma once

// One token of each of several sequences through a recurrent layer, as far as the gated norm.

#include "core/kernels/warp/scan_tokens.h"

namespace conclave::warp {

struct SteppedStates {
  RecurrentShape shape;
  Array projected;
  const int64_t* addresses;  // [sequences, 2]: of each one's history, and of its memory

  [[nodiscard]] CONCLAVE_PORTABLE Array history(int64_t sequence) const {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return {reinterpret_cast<const void*>(addresses[2 * sequence]), projected.is_bf16()};
  }
  [[nodiscard]] CONCLAVE_PORTABLE Array row(int64_t sequence) const {
    return projected.from(sequence * shape.projected_width());
  }
};

// There is one warp per sequence and head. A lane has its own columns of the head's memory.
struct StepStates : SteppedStates {
  const float* conv;       // as in RecurrentCall, and so are the next four
  const float* conv_bias;  // may be null, as may `skip`
  const float* log_rate;
  const float* decay_bias;
  const float* skip;
  float* scratch;  // [warps, 2, key_dim]
  Array mixed;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const int64_t sequence = warp / shape.heads;
    const int64_t head = warp % shape.heads;
    const int64_t size = shape.key_dim;
    const int64_t first_key = head / (shape.heads / shape.key_heads) * size;
    float* query = scratch + warp * 2 * size;
    float* key = query + size;
    float query_square = 0;
    float key_square = 0;
    for (int64_t i = lanes.index(); i < size; i += Lanes::count) {
      query[i] = channel(sequence, shape.query_channel() + first_key + i);
      key[i] = channel(sequence, shape.key_channel() + first_key + i);
      query_square += query[i] * query[i];
      key_square += key[i] * key[i];
    }
    query_square = (lanes.sum(query_square) + unit_length_eps) * static_cast<float>(size);
    key_square = lanes.sum(key_square) + unit_length_eps;
    lanes.sync();

    const bool is_delta = shape.is_delta();
    const float query_factor = is_delta ? fast_inverse(sqrtf(query_square)) : 1;
    const float key_factor = is_delta ? fast_inverse(sqrtf(key_square)) : 1;
    const float logit = row(sequence).at(shape.decay_column() + head) + decay_bias[head];
    const float step = logit > 20 ? logit : log1pf(expf(logit));
    const float fade = expf(-step * expf(log_rate[head]));
    const float strength =
        is_delta ? sigmoid(row(sequence).at(shape.strength_column() + head)) : step;
    const int64_t width = shape.value_dim;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    float* memory = reinterpret_cast<float*>(addresses[2 * sequence + 1]) + head * size * width;
    for (int64_t column = lanes.index(); column < width; column += Lanes::count) {
      const float value = channel(sequence, shape.value_channel() + head * width + column);
      float recalled = 0;
      for (int64_t i = 0; is_delta && i < size; ++i)
        recalled += memory[i * width + column] * key[i];
      const float written = (value - recalled * key_factor * fade) * strength * key_factor;
      float read = 0;
      for (int64_t i = 0; i < size; ++i) {
        float& element = memory[i * width + column];
        element = element * fade + key[i] * written;
        read += element * query[i];
      }
      mixed.put(warp * width + column, read * query_factor + (skip ? skip[head] * value : 0));
    }
  }

 private:
  // After the convolution and its SiLU.
  [[nodiscard]] CONCLAVE_PORTABLE float channel(int64_t sequence, int64_t index) const {
    const float* taps = conv + index * shape.taps;
    float sum = conv_bias ? conv_bias[index] : 0;
    for (int64_t tap = 0; tap + 1 < shape.taps; ++tap)
      sum += history(sequence).at(tap * shape.channels() + index) * taps[tap];
    sum += row(sequence).at(shape.channels_column() + index) * taps[shape.taps - 1];
    return sum * sigmoid(sum);
  }
};

// Moves each history on by a row. There is one warp per sequence and span.
struct StepHistories : SteppedStates {
  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const int64_t width = shape.channels();
    for_own_columns(warp, width, lanes, [&](int64_t sequence, int64_t at, int64_t count) {
      const Array rows = history(sequence);
      for (int64_t next = 1; next < shape.taps; ++next) {
        const Array source = next + 1 < shape.taps ? rows.from(next * width)
                                                   : row(sequence).from(shape.channels_column());
        rows.store((next - 1) * width + at, count, source.load(at, count));
      }
    });
  }
};

}  // namespace conclave::warp
