#pragma once

// The chunked scan's forward pass, in the terms of scan.h.

#include "core/kernels/warp/scan.h"

namespace conclave::warp {

// The scalars, P and L. There is one warp per chunk and head.
struct ScanPairs : Scan {
  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const auto unit = static_cast<int32_t>(warp);
    const ScanChunk own = chunk(unit / static_cast<int32_t>(shape.heads));
    if (own.tokens == 0) return;
    find_scalars(own, unit, lanes);
    CONCLAVE_NO_UNROLL
    for (int is_lower = 0; is_lower < (shape.is_delta() ? 2 : 1); ++is_lower) {
      Sums sums{};
      add_product<Form::plain, Form::transposed>(sums, keys(is_lower ? k : q, unit), keys(k, unit),
                                                 key_stride, lanes);
      const Matrix target = pairs(is_lower ? Array(lower) : p, unit);
      for_each_sum(sums, lanes, [&](int row, int column, const Pack& dots) {
        const float factor = is_lower ? scalar(Scalar::strength, unit)[row] : 1;
        target.store(row, column, dots * decays(unit, row, column, is_lower) * factor);
      });
    }
  }

 private:
  template <class Lanes>
  CONCLAVE_PORTABLE void find_scalars(const ScanChunk& own, int32_t unit, Lanes lanes) const {
    const int head = unit % static_cast<int32_t>(shape.heads);
    float* log_fades = scalar(Scalar::log_fade, unit);
    for (int row = lanes.index(); row < square; row += Lanes::count) {
      float step = 0;
      float strength = 0;
      if (const int64_t token = own.first_token + row; row < own.tokens) {
        const float logit = decay_logit(token, head);
        strength = step = logit > 20 ? logit : log1pf(expf(logit));
        if (shape.is_delta()) {
          strength = sigmoid(
              projected.at(token * shape.projected_width() + shape.strength_column() + head));
        }
      }
      log_fades[row] = -step * expf(log_rate[head]);
      scalar(Scalar::strength, unit)[row] = strength;
    }
    lanes.sync();
    for (int row = lanes.index(); row < square; row += Lanes::count) {
      float total = 0;
      float after = 0;
      for (int i = 0; i < own.tokens; ++i) {
        total += i <= row ? log_fades[i] : 0;
        after += i <= row ? 0 : log_fades[i];
      }
      scalar(Scalar::total, unit)[row] = total;
      scalar(Scalar::from_start, unit)[row] = expf(total);
      scalar(Scalar::to_end, unit)[row] = expf(after);
    }
    lanes.sync();
  }
};

// (I + L)⁻¹ by forward substitution, in fp32. A lane solves one column in its registers, so there
// are two warps per chunk and head.
struct ScanInverse : Scan {
  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const auto unit = static_cast<int32_t>(warp / 2);
    const int rows = chunk(unit / static_cast<int32_t>(shape.heads)).tokens;
    if (rows == 0) return;
    const int column = static_cast<int>(warp % 2) * Lanes::count + lanes.index();
    const Array factors(lower + int64_t{unit} * square * square);
    const Array target = pairs(inverse, unit).data.from(column);
    float solved[square]{};
    CONCLAVE_UNROLL
    for (int row = 0; row < square; ++row) {
      float value = row == column ? 1 : 0;
      if (row < rows) {
        CONCLAVE_UNROLL
        for (int first = 0; first < row; first += pack_size) {
          const Pack own = factors.load_aligned(row * square + first);
          CONCLAVE_UNROLL
          for (int i = 0; i < pack_size; ++i) value -= own[i] * solved[first + i];
        }
      }
      solved[row] = value;
      target.put(int64_t{row} * square, value);
    }
  }
};

// U and the states, a chunk after another. There is one warp per Strand.
struct ScanStates : Scan {
  Array memory;  // optional, for one sequence: RecurrentState::memory, which is carried on

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const Strand own = strand(warp);
    const auto heads = static_cast<int32_t>(shape.heads);
    begin(own, lanes);
    for (int32_t unit = own.first_unit; unit <= own.last_unit; unit += heads) {
      lanes.sync();
      find_updates(unit, own.column, lanes);
      if (unit == own.last_unit && !memory.exists()) return;
      lanes.sync();
      CONCLAVE_NO_UNROLL
      for (int top = 0; top < key_stride; top += square) {
        const Matrix kept = state(Array(running), own.index).from(top, own.column);
        const float fade = scalar(Scalar::from_start, unit)[square - 1];
        Sums sums;
        for_each_sum(sums, lanes, [&](int row, int column, Pack& values) {
          values = kept.load(row, column) * fade;
        });
        add_product<Form::transposed, Form::plain>(sums, keys(k, unit).from(0, top),
                                                   values(faded_u, unit).from(0, own.column),
                                                   square, lanes);
        store_sums(sums, state(Array(running), own.index).from(top, own.column), lanes);
        if (unit < own.last_unit)
          store_sums(sums, state(states, unit + heads).from(top, own.column), lanes);
      }
    }
    lanes.sync();
    for_each_remembered(own, lanes, [&](int row, int column, int64_t at, int64_t count) {
      memory.store(at, count, state(Array(running), own.index).load(row, column));
    });
  }

 private:
  // Calls body(row, column, the offset in `memory`, the elements left in its row).
  template <class Lanes, class Body>
  CONCLAVE_PORTABLE void for_each_remembered(const Strand& own, Lanes lanes, Body body) const {
    const int column = own.column + lanes.index() % pack_size * pack_size;
    for (int row = lanes.index() / pack_size; row < shape.key_dim;
         row += Lanes::count / pack_size) {
      body(row, column, (own.index * shape.key_dim + row) * shape.value_dim + column,
           shape.value_dim - column);
    }
  }

  template <class Lanes>
  CONCLAVE_PORTABLE void begin(const Strand& own, Lanes lanes) const {
    const auto set = [&](int row, int column, const Pack& values) {
      state(Array(running), own.index).store(row, column, values);
      state(states, own.first_unit).store(row, column, values);
    };
    for (int row = lanes.index() / pack_size; row < key_stride; row += Lanes::count / pack_size)
      set(row, own.column + lanes.index() % pack_size * pack_size, Pack{});
    if (!memory.exists()) return;
    for_each_remembered(own, lanes, [&](int row, int column, int64_t at, int64_t count) {
      set(row, column, memory.load(at, count));
    });
  }

  template <class Lanes>
  CONCLAVE_PORTABLE void find_updates(int32_t unit, int first, Lanes lanes) const {
    const auto own = [&](const Array& all) { return values(all, unit).from(0, first); };
    Sums sums{};
    if (shape.is_delta()) {
      add_product<Form::plain, Form::plain>(sums, keys(k, unit), state(states, unit).from(0, first),
                                            key_stride, lanes);
    }
    for_each_sum(sums, lanes, [&](int row, int column, Pack& values) {
      values = (own(v).load(row, column) - values * scalar(Scalar::from_start, unit)[row]) *
               scalar(Scalar::strength, unit)[row];
    });
    if (shape.is_delta()) {
      store_sums(sums, own(u), lanes);
      lanes.sync();
      sums = {};
      add_product<Form::plain, Form::plain>(sums, pairs(inverse, unit), own(u), square, lanes);
      lanes.sync();
    }
    for_each_sum(sums, lanes, [&](int row, int column, const Pack& values) {
      own(u).store(row, column, values);
      own(faded_u).store(row, column, values * scalar(Scalar::to_end, unit)[row]);
    });
  }
};

// O, in the order of tokens. There is one warp per chunk, head and 64 values.
struct ScanOutputs : Scan {
  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const int32_t tiles = value_stride / square;
    const int32_t unit = static_cast<int32_t>(warp) / tiles;
    const int first = static_cast<int32_t>(warp) % tiles * square;
    const int head = unit % static_cast<int32_t>(shape.heads);
    const ScanChunk own = chunk(unit / static_cast<int32_t>(shape.heads));
    if (own.tokens == 0) return;
    Sums sums{};
    add_product<Form::plain, Form::plain>(sums, keys(q, unit), state(states, unit).from(0, first),
                                          key_stride, lanes);
    for_each_sum(sums, lanes, [&](int row, int column, Pack& found) {
      found = found * scalar(Scalar::from_start, unit)[row];
      if (skip) found = found + values(v, unit).load(row, first + column) * skip[head];
    });
    add_product<Form::plain, Form::plain>(sums, pairs(p, unit), values(u, unit).from(0, first),
                                          square, lanes);
    const Array target =
        mixed.from(own.first_token * shape.value_width() + head * shape.value_dim + first);
    for_each_sum(sums, lanes, [&](int row, int column, const Pack& found) {
      if (row < own.tokens)
        target.store(row * shape.value_width() + column, shape.value_dim - first - column, found);
    });
  }
};

}  // namespace conclave::warp
