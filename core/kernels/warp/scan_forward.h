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

// Sets each document's first state, or after the scan hands its last one on. There is one warp per
// Strand.
struct ScanEnds : Scan {
  Array memory;  // optional, for one sequence: RecurrentState::memory
  bool is_after;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const Strand own = strand(warp);
    const Matrix kept = state(Array(running), own.index);
    const int column = own.column + lanes.index() % pack_size * pack_size;
    for (int row = lanes.index() / pack_size; row < key_stride; row += Lanes::count / pack_size) {
      const int64_t at = (own.index * shape.key_dim + row) * shape.value_dim + column;
      const int64_t count = memory.exists() && row < shape.key_dim ? shape.value_dim - column : 0;
      if (is_after) {
        memory.store(at, count, kept.load(row, column));
        continue;
      }
      const Pack values = count > 0 ? memory.load(at, count) : Pack{};
      kept.store(row, column, values);
      state(states, own.first_unit).store(row, column, values);
    }
  }
};

// U and the states, a chunk after another. There is one warp per Strand.
struct ScanStates : Scan {
  bool wants_last_state;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const Strand own = strand(warp);
    const auto heads = static_cast<int32_t>(shape.heads);
    const auto kept = [&](int top) {
      return state(Array(running), computed_here(own.index)).from(top, own.column);
    };
    for (int32_t unit = own.first_unit; unit <= own.last_unit; unit += heads) {
      lanes.sync();
      find_updates(unit, own.column, lanes);
      if (unit == own.last_unit && !wants_last_state) return;
      lanes.sync();
      CONCLAVE_NO_UNROLL
      for (int top = 0; top < key_stride; top += square) {
        const float fade = scalar(Scalar::from_start, unit)[square - 1];
        const Matrix before = kept(top);
        Sums sums;
        for_each_sum(sums, lanes, [&](int row, int column, Pack& found) {
          found = before.load(row, column) * fade;
        });
        add_product<Form::transposed, Form::plain>(sums, keys(k, unit).from(0, top),
                                                   values(faded_u, unit).from(0, own.column),
                                                   square, lanes);
        store_sums(sums, kept(top), lanes);
        if (unit < own.last_unit)
          store_sums(sums, state(states, unit + heads).from(top, own.column), lanes);
      }
    }
  }

 private:
  template <class Lanes>
  CONCLAVE_PORTABLE void find_updates(int32_t unit, int first, Lanes lanes) const {
    const auto own = [&](const Array& all) { return values(all, unit).from(0, first); };
    const auto keep = [&](int row, int column, const Pack& update) {
      own(u).store(row, column, update);
      own(faded_u).store(row, column, update * scalar(Scalar::to_end, unit)[row]);
    };
    Sums sums{};
    add_product<Form::plain, Form::plain>(sums, keys(k, unit), state(states, unit).from(0, first),
                                          shape.is_delta() ? key_stride : 0, lanes);
    for_each_sum(sums, lanes, [&](int row, int column, const Pack& recalled) {
      const Pack left = own(v).load(row, column) - recalled * scalar(Scalar::from_start, unit)[row];
      const Pack written = left * scalar(Scalar::strength, unit)[row];
      shape.is_delta() ? own(u).store(row, column, written) : keep(row, column, written);
    });
    if (!shape.is_delta()) return;
    lanes.sync();
    sums = {};
    add_product<Form::plain, Form::plain>(sums, pairs(inverse, unit), own(u), square, lanes);
    lanes.sync();
    for_each_sum(sums, lanes, keep);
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
