#pragma once

#include "core/kernels/cpu/routines.h"
#include "core/kernels/cpu/simd/vector.h"

namespace conclave::cpu {
namespace {

// An activation's value and derivative.
struct ActivationValue {
  Vec value;
  Vec slope;
};

// Only as exact as a result of this type needs.
CONCLAVE_PORTABLE Vec sigmoid_for(Type type, Vec x) {
  return reciprocal_for(type, 1.0F + exp_for(type, x < -87.0F ? splat(87) : -x));
}

// Evaluates the activation's curve. If it is gated, the caller multiplies that by `factor`.
CONCLAVE_PORTABLE ActivationValue curve(Activation activation, Type type, Vec x) {
  if (activation == Activation::relu) {
    return {x < 0.0F ? Vec{} : x, x > 0.0F ? splat(1) : Vec{}};
  }
  if (activation == Activation::relu_squared) {
    const Vec positive = x < 0.0F ? Vec{} : x;
    return {positive * positive, 2.0F * positive};
  }
  if (activation == Activation::geglu) {  // GELU's tanh form, as (1 + tanh u) / 2 = sigmoid(2u)
    constexpr float linear = 1.59576912F;
    constexpr float cubic = 0.044715F * linear;
    const Vec sigmoid = sigmoid_for(type, x * (linear + cubic * x * x));
    const Vec value = x * sigmoid;
    return {value, sigmoid + value * (1.0F - sigmoid) * (linear + 3 * cubic * x * x)};
  }
  if (activation == Activation::swiglu) {
    const Vec sigmoid = sigmoid_for(type, x);
    const Vec value = x * sigmoid;
    return {value, sigmoid + value * (1.0F - sigmoid)};
  }
  if (activation == Activation::clamped_swiglu) {
    const Vec clamped = x > swiglu_limit ? splat(swiglu_limit) : x;
    const Vec sigmoid = sigmoid_for(type, clamped * swiglu_sharpness);
    const Vec value = clamped * sigmoid;
    return {value,
            x > swiglu_limit ? Vec{} : sigmoid + value * swiglu_sharpness * (1.0F - sigmoid)};
  }
  // GELU. The normal CDF is accurate to 1e-7: Abramowitz and Stegun, formula 26.2.17.
  const Vec density = exp(x * x * -0.5F) * 0.39894228F;
  const Vec t = reciprocal_for(Type::fp32, 1.0F + 0.2316419F * max(x, -x));
  const Vec series =
      0.319381530F +
      t * (-0.356563782F + t * (1.781477937F + t * (-1.821255978F + t * 1.330274429F)));
  const Vec tail = density * t * series;
  const Vec below = x < 0.0F ? tail : 1.0F - tail;
  return {x * below, below + x * density};
}

// A gated activation's factor, from the second half of `hidden`.
CONCLAVE_PORTABLE ActivationValue factor(Activation activation, Vec x) {
  if (activation != Activation::clamped_swiglu) return {x, splat(1)};
  const Vec clamped = x > swiglu_limit    ? splat(swiglu_limit)
                      : x < -swiglu_limit ? splat(-swiglu_limit)
                                          : x;
  return {clamped + 1.0F, clamped == x ? splat(1) : Vec{}};
}

CONCLAVE_PORTABLE void activate_in(const ActivationArgs args, Activation activation, Type type,
                                   const Matrix out) {
  const int64_t width = args.width;
  for (int64_t row = 0; row < args.rows; ++row) {
    char* target = out.row(row);
    const char* hidden = args.hidden.row(row);
    const float gate = args.gates[row];
    for_each_vector(width, [&](int64_t at, int64_t count) {
      Vec values = curve(activation, type, load(hidden, type, at, count)).value;
      if (is_gated(activation))
        values *= factor(activation, load(hidden, type, width + at, count)).value;
      store(target, type, at, values * gate, count);
    });
  }
}

CONCLAVE_PORTABLE void activate_backward_in(const ActivationArgs args, Activation activation,
                                            Type type, float* work, float* d_gates) {
  const int64_t width = args.width;
  for (int64_t row = 0; row < args.rows; ++row, work += width) {
    char* hidden = args.hidden.row(row);
    const float gate = args.gates[row];
    const char* upcoming = hidden + args.hidden.stride * size_of(type) * 2;
    Vec d_gate{};
    for_each_vector(width, [&](int64_t at, int64_t count) {
      __builtin_prefetch(upcoming + at * size_of(type) * (is_gated(activation) ? 2 : 1), 1);
      const Vec upstream = load(work, at, count);
      auto [value, slope] = curve(activation, type, load(hidden, type, at, count));
      if (is_gated(activation)) {
        const ActivationValue other = factor(activation, load(hidden, type, width + at, count));
        store(hidden, type, width + at, upstream * gate * value * other.slope, count);
        value *= other.value;
        slope *= other.value;
      }
      store(hidden, type, at, upstream * gate * slope, count);
      store(work, at, value * gate, count);
      d_gate += upstream * value;
    });
    d_gates[row] = sum_of(d_gate);
  }
}

// Calls run(activation, type), with constants for the case that published models use.
template <class Run>
CONCLAVE_PORTABLE void with_constants(const ActivationArgs& args, Run run) {
  args.activation == Activation::swiglu&& args.hidden.type == Type::bf16
      ? run(Activation::swiglu, Type::bf16)
      : run(args.activation, args.hidden.type);
}

[[gnu::flatten]] inline void activate(const ActivationArgs& args, const Matrix& out) {
  with_constants(
      args, [&](Activation activation, Type type) { activate_in(args, activation, type, out); });
}

[[gnu::flatten]] inline void activate_backward(const ActivationArgs& args, float* work,
                                               float* d_gates) {
  with_constants(args, [&](Activation activation, Type type) {
    activate_backward_in(args, activation, type, work, d_gates);
  });
}

[[gnu::flatten]] inline void apply_gate(const GateArgs& args, Range range, void* y) {
  const auto [x, logits, type] = args;
  for_each_vector(range.size(), [&](int64_t offset, int64_t count) {
    const int64_t at = range.begin + offset;
    const Vec gate = sigmoid_for(type, load(logits, type, at, count));
    store(y, type, at, load(x, type, at, count) * gate, count);
  });
}

[[gnu::flatten]] inline void apply_gate_backward(const GateArgs& args, Range range, void* d_y,
                                                 void* d_logits) {
  const auto [x, logits, type] = args;
  for_each_vector(range.size(), [&](int64_t offset, int64_t count) {
    const int64_t at = range.begin + offset;
    const Vec gate = sigmoid_for(Type::fp32, load(logits, type, at, count));
    const Vec d_x = load(d_y, type, at, count) * gate;
    store(d_y, type, at, d_x, count);
    store(d_logits, type, at, d_x * load(x, type, at, count) * (1.0F - gate), count);
  });
}

}  // namespace
}  // namespace conclave::cpu
