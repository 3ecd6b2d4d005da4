#pragma once

// The chunked scan's backward pass, in the terms of scan.h. It follows a forward pass, whose
// buffers it uses up. R is what the inverse multiplies, or U itself for Mamba.

#include "core/kernels/warp/scan_forward.h"

namespace conclave::warp {

struct ScanGradients : Scan {
  Array d_projected;
  Array d_o;        // [chunks, H, 64, value_stride], as are the next two
  Array faded_d_o;  // exp(G) ∘ d_o
  Array d_r;
  Array d_states;  // like `states`, but of the state that each chunk ends with
  Array d_q, d_k;  // [chunks, H, 64, key_stride]: each head's term

  // The gradient of K·S, under the delta rule, which has no more use for the values.
  [[nodiscard]] CONCLAVE_PORTABLE Matrix d_recalled(int32_t unit) const { return values(v, unit); }
};

// The gradients of R and of the states, from a document's end. There is one warp per Strand.
struct ScanStatesBackward : ScanGradients {
  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const Strand own = strand(warp);
    const auto heads = static_cast<int32_t>(shape.heads);
    const auto kept = [&](int top) {
      return state(Array(running), own.index).from(top, own.column);
    };
    for (int row = lanes.index() / pack_size; row < key_stride; row += Lanes::count / pack_size) {
      const int column = lanes.index() % pack_size * pack_size;
      kept(0).store(row, column, Pack{});
      state(d_states, own.last_unit).store(row, own.column + column, Pack{});
    }
    for (int32_t unit = own.last_unit;; unit -= heads) {
      lanes.sync();
      through_updates(unit, own.column, lanes);
      if (unit == own.first_unit) return;
      lanes.sync();
      CONCLAVE_NO_UNROLL
      for (int top = 0; top < key_stride; top += square) {
        const float fade = scalar(Scalar::from_start, unit)[square - 1];
        Sums sums;
        for_each_sum(sums, lanes, [&](int row, int column, Pack& found) {
          found = kept(top).load(row, column) * fade;
        });
        CONCLAVE_NO_UNROLL
        for (int of_keys = 0; of_keys < (shape.is_delta() ? 2 : 1); ++of_keys) {
          add_product<Form::transposed, Form::plain>(
              sums, keys(of_keys ? k : q, unit).from(0, top),
              (of_keys ? d_recalled(unit) : values(faded_d_o, unit)).from(0, own.column), square,
              lanes);
        }
        store_sums(sums, kept(top), lanes);
        store_sums(sums, state(d_states, unit - heads).from(top, own.column), lanes);
      }
    }
  }

 private:
  template <class Lanes>
  CONCLAVE_PORTABLE void through_updates(int32_t unit, int first, Lanes lanes) const {
    const auto own = [&](const Array& all) { return values(all, unit).from(0, first); };
    Sums sums{};
    add_product<Form::plain, Form::plain>(sums, keys(k, unit), state(d_states, unit).from(0, first),
                                          key_stride, lanes);
    scale_rows(sums, scalar(Scalar::to_end, unit), lanes);
    add_product<Form::transposed, Form::plain>(sums, pairs(p, unit), own(d_o), square, lanes);
    store_sums(sums, own(d_r), lanes);
    if (!shape.is_delta()) return;
    lanes.sync();
    sums = {};
    add_product<Form::transposed, Form::plain>(sums, pairs(inverse, unit), own(d_r), square, lanes);
    lanes.sync();
    for_each_sum(sums, lanes, [&](int row, int column, const Pack& found) {
      own(d_r).store(row, column, found);
      const float factor =
          scalar(Scalar::strength, unit)[row] * scalar(Scalar::from_start, unit)[row];
      d_recalled(unit).store(row, first + column, found * -factor);
    });
  }
};

// Puts the gradient of Q·Kᵀ in the place of P, that of K·Kᵀ in the place of the inverse, and that
// of D's exponents in the place of L. There is one warp per chunk and head.
struct ScanPairsBackward : ScanGradients {
  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const auto unit = static_cast<int32_t>(warp);
    if (chunk(unit / static_cast<int32_t>(shape.heads)).tokens == 0) return;
    const Matrix d_exponents = pairs(Array(lower), unit);
    Sums sums{};
    if (shape.is_delta()) {
      add_product<Form::plain, Form::transposed>(sums, values(d_r, unit), values(u, unit),
                                                 value_stride, lanes);
      for_each_sum(sums, lanes, [&](int row, int column, Pack& found) {
        d_exponents.store(row, column, found * d_exponents.load(row, column) * -1);
        const float factor = -scalar(Scalar::strength, unit)[row];
        pairs(inverse, unit).store(row, column, found * decays(unit, row, column, true) * factor);
        found = {};
      });
    }
    add_product<Form::plain, Form::transposed>(sums, values(d_o, unit), values(u, unit),
                                               value_stride, lanes);
    for_each_sum(sums, lanes, [&](int row, int column, const Pack& found) {
      const Pack own = found * pairs(p, unit).load(row, column);
      d_exponents.store(row, column, shape.is_delta() ? own + d_exponents.load(row, column) : own);
      pairs(p, unit).store(row, column, found * decays(unit, row, column, false));
      if (column == 0) scalar(Scalar::d_total, unit)[row] = scalar(Scalar::d_to_end, unit)[row] = 0;
    });
  }
};

// The gradients of Q and K, and what reaches G through the states. There is one warp per chunk and
// head.
struct ScanKeysBackward : ScanGradients {
  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const auto unit = static_cast<int32_t>(warp);
    if (chunk(unit / static_cast<int32_t>(shape.heads)).tokens == 0) return;
    CONCLAVE_NO_UNROLL
    for (int first = 0; first < key_stride; first += square) {
      const auto own = [&](const Array& all) { return keys(all, unit).from(0, first); };
      const auto add_through = [&](Sums& sums, const Matrix& rows, const Array& all) {
        add_product<Form::plain, Form::transposed>(sums, rows, state(all, unit).from(first, 0),
                                                   value_stride, lanes);
      };
      Sums sums{};
      add_through(sums, values(faded_d_o, unit), states);
      add_dots(sums, own(q), unit, 1, 0, lanes);
      add_product<Form::plain, Form::plain>(sums, pairs(p, unit), own(k), square, lanes);
      store_sums(sums, own_keys(d_q, unit).from(0, first), lanes);

      sums = {};
      add_through(sums, values(faded_u, unit), d_states);
      add_dots(sums, own(k), unit, shape.is_delta() ? -1 : 0, 1, lanes);
      if (shape.is_delta()) {
        add_through(sums, d_recalled(unit), states);
        add_dots(sums, own(k), unit, 1, 0, lanes);
        add_product<Form::plain, Form::plain>(sums, pairs(inverse, unit), own(k), square, lanes);
        add_product<Form::transposed, Form::plain>(sums, pairs(inverse, unit), own(k), square,
                                                   lanes);
      }
      add_product<Form::transposed, Form::plain>(sums, pairs(p, unit), own(q), square, lanes);
      store_sums(sums, own_keys(d_k, unit).from(0, first), lanes);
    }
  }

 private:
  // Adds each row's dot product to its two scalars, with these factors.
  template <class Lanes>
  CONCLAVE_PORTABLE void add_dots(Sums& sums, const Matrix& other, int32_t unit, float to_total,
                                  float to_end, Lanes lanes) const {
    for_each_sum(sums, lanes, [&](int row, int column, const Pack& found) {
      const float dot = lanes.sum(sum_of(found * other.load(row, column)), 4);
      if (lanes.index() % 4 != 0) return;
      scalar(Scalar::d_total, unit)[row] += to_total * dot;
      scalar(Scalar::d_to_end, unit)[row] += to_end * dot;
    });
  }
};

// The gradients of each token's decay and strength. Their terms are summed as they arise: the
// shorter way, as the difference of d_o·O and d_v·V, loses a fast-fading head's to rounding. There
// is one warp per chunk and head.
struct ScanScalarsBackward : ScanGradients {
  float* terms;  // [N, 3, H]: of the gradients of log_rate, decay_bias and skip

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const auto unit = static_cast<int32_t>(warp);
    const ScanChunk own = chunk(unit / static_cast<int32_t>(shape.heads));
    if (own.tokens == 0) return;
    float* d_totals = scalar(Scalar::d_total, unit);
    const float* d_exponents = lower + int64_t{unit} * square * square;
    for (int row = lanes.index(); row < own.tokens; row += Lanes::count) {
      float sum = d_totals[row];
      for (int i = 0; i < row; ++i) sum += d_exponents[row * square + i];
      for (int i = row + 1; i < own.tokens; ++i) sum -= d_exponents[i * square + row];
      d_totals[row] = sum;
    }
    float of_state = 0;
    for_each_pack(int64_t{key_stride} * value_stride, lanes, [&](int64_t at, int64_t /*count*/) {
      of_state += sum_of(state(states, unit).data.load_aligned(at) *
                         state(d_states, unit).data.load_aligned(at));
    });
    of_state = lanes.sum(of_state) * scalar(Scalar::from_start, unit)[square - 1];
    lanes.sync();
    for (int row = lanes.index(); row < own.tokens; row += Lanes::count) {
      float d_log_fade = of_state;
      for (int i = 0; i < own.tokens; ++i)
        d_log_fade += i < row ? scalar(Scalar::d_to_end, unit)[i] : d_totals[i];
      finish(unit, row, own.first_token + row, d_log_fade);
    }
  }

 private:
  CONCLAVE_PORTABLE void finish(int32_t unit, int row, int64_t token, float d_log_fade) const {
    const auto dot = [&](const Array& left, const Array& right) {
      float sum = 0;
      for (int at = 0; at < shape.value_dim; at += pack_size)
        sum += sum_of(values(left, unit).load(row, at) * values(right, unit).load(row, at));
      return sum;
    };
    const int head = unit % static_cast<int32_t>(shape.heads);
    const int64_t first = token * shape.projected_width() + head;
    float d_step = -d_log_fade * expf(log_rate[head]);
    if (shape.is_delta()) {
      const float strength = scalar(Scalar::strength, unit)[row];
      d_projected.put(first + shape.strength_column(), (1 - strength) * dot(d_r, u));
    } else {
      d_step += dot(d_r, v);
    }
    const float d_logit = d_step * sigmoid(decay_logit(token, head));
    d_projected.put(first + shape.decay_column(), d_logit);
    float* own = terms + token * 3 * shape.heads + head;
    own[0] = d_log_fade * scalar(Scalar::log_fade, unit)[row];
    own[shape.heads] = d_logit;
    own[2 * shape.heads] = skip ? dot(d_o, v) : 0;
  }
};

}  // namespace conclave::warp
