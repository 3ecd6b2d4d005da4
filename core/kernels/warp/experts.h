#pragma once

// The experts' activation, and the kernels around their products.

#include "core/kernels/warp/gradient.h"
#include "core/options.h"

namespace conclave::warp {

// An activation's value and derivative.
struct ActivationValue {
  float value;
  float slope;
};

// Evaluates the activation's curve. If it is gated, the caller multiplies that by `factor`.
CONCLAVE_PORTABLE ActivationValue curve(Activation activation, float x) {
  if (activation == Activation::relu) return {x < 0 ? 0 : x, x > 0 ? 1.0F : 0.0F};
  if (activation == Activation::relu_squared) return {x < 0 ? 0 : x * x, x < 0 ? 0 : 2 * x};
  if (activation == Activation::swiglu) {
    const float open = sigmoid(x);
    return {x * open, open * (1 + x * (1 - open))};
  }
  if (activation == Activation::geglu) {
    const float open = sigmoid(x * (geglu_linear + geglu_cubic * x * x));
    return {x * open, open + open * (1 - open) * x * (geglu_linear + 3 * geglu_cubic * x * x)};
  }
  if (activation == Activation::clamped_swiglu) {
    const float clamped = x > swiglu_limit ? swiglu_limit : x;
    const float sharp = clamped * swiglu_sharpness;
    const float open = sigmoid(sharp);
    return {clamped * open, x > swiglu_limit ? 0 : open * (1 + sharp * (1 - open))};
  }
  const float below = 0.5F * (1 + erff(0.70710678F * x));
  return {x * below, below + x * 0.39894228F * expf(-0.5F * x * x)};
}

// The factor from the second half of `hidden`, which only a gated activation has.
CONCLAVE_PORTABLE ActivationValue factor(Activation activation, float x) {
  if (activation == Activation::swiglu || activation == Activation::geglu) return {x, 1};
  if (activation != Activation::clamped_swiglu) return {1, 0};
  if (fabsf(x) > swiglu_limit) return {copysignf(swiglu_limit, x) + 1, 0};
  return {x + 1, 1};
}

// gate · activation(hidden), where `first` and `second` are the halves of `hidden`.
CONCLAVE_PORTABLE Pack activate(Activation activation, const Pack& first, const Pack& second,
                                float gate) {
  return make_pack([&](int i) {
    return curve(activation, first[i]).value * gate * factor(activation, second[i]).value;
  });
}

struct ActivationGradients {
  Pack d_first;
  Pack d_second;
  Pack output;   // of `activate`, recomputed
  float d_gate;  // this Pack's term
};

// `upstream` is the gradient of the output of `activate`.
CONCLAVE_PORTABLE ActivationGradients activate_backward(Activation activation, const Pack& upstream,
                                                        const Pack& first, const Pack& second,
                                                        float gate) {
  ActivationGradients found{};
  for (int i = 0; i < pack_size; ++i) {
    const ActivationValue point = curve(activation, first[i]);
    const ActivationValue other = factor(activation, second[i]);
    const float value = point.value * other.value;
    found.d_first[i] = upstream[i] * gate * point.slope * other.value;
    found.d_second[i] = upstream[i] * gate * point.value * other.slope;
    found.output[i] = value * gate;
    found.d_gate += upstream[i] * value;
  }
  return found;
}

// Each warp handles one slot, which is one row of the sorted assignments.
struct ActivationArgs {
  Activation activation;
  int64_t width;  // F
  const float* gates;
  Array hidden;  // [slots, F], or [slots, 2F] if gated
  Array work;    // [slots, F]

  [[nodiscard]] CONCLAVE_PORTABLE bool is_gated() const { return conclave::is_gated(activation); }
};

// work = gate · activation(hidden).
struct Activate : ActivationArgs {
  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t slot, Lanes lanes) const {
    const int64_t start = slot * width * (is_gated() ? 2 : 1);
    const float gate = gates[slot];
    for_each_pack(width, lanes, [&](int64_t at, int64_t count) {
      const Pack second = is_gated() ? hidden.load(start + width + at, count) : Pack{};
      work.store(slot * width + at, count,
                 activate(activation, hidden.load(start + at, count), second, gate));
    });
  }
};

// On entry `work` holds the gradient of Activate's output, and on return that output, recomputed.
// `hidden` is overwritten with its gradient.
struct ActivateBackward : ActivationArgs {
  float* d_gates;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t slot, Lanes lanes) const {
    const int64_t start = slot * width * (is_gated() ? 2 : 1);
    const float gate = gates[slot];
    float d_gate = 0;
    for_each_pack(width, lanes, [&](int64_t at, int64_t count) {
      const ActivationGradients found = activate_backward(
          activation, work.load(slot * width + at, count), hidden.load(start + at, count),
          is_gated() ? hidden.load(start + width + at, count) : Pack{}, gate);
      if (is_gated()) hidden.store(start + width + at, count, found.d_second);
      hidden.store(start + at, count, found.d_first);
      work.store(slot * width + at, count, found.output);
      d_gate += found.d_gate;
    });
    d_gate = lanes.sum(d_gate);
    if (lanes.index() == 0) d_gates[slot] = d_gate;
  }
};

// Gives each assignment the sum of its slot's terms, or zero if it has no slot. Each lane takes
// one.
struct GateGradients {
  int64_t size;  // R·k
  int64_t terms_per_slot;
  const int32_t* slots;
  const float* terms;
  float* d_gates;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    for (int64_t i = warp * 32 + lanes.index(); i < smaller(size, (warp + 1) * 32);
         i += Lanes::count) {
      float sum = 0;
      for (int64_t j = 0; slots[i] >= 0 && j < terms_per_slot; ++j) {
        sum += terms[slots[i] * terms_per_slot + j];
      }
      d_gates[i] = sum;
    }
  }
};

// grad[e] += addend[packed_indices[e]], unless that index is -1. There is one warp per expert and
// span.
struct AddGroups {
  static constexpr int64_t span = 4 * column_span;

  int64_t size;  // elements in one expert's matrix
  const int32_t* packed_indices;
  Array addend;
  Gradient grad;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const int64_t spans = ceil_div(size, span);
    const int64_t expert = warp / spans;
    const int64_t place = packed_indices[expert];
    if (place < 0) return;
    for_each_pack_in_span(warp % spans, span, size, lanes, [&](int64_t at, int64_t count) {
      grad.add(expert * size + at, count, addend.load(place * size + at, count));
    });
  }
};

}  // namespace conclave::warp
