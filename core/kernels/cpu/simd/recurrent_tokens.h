#pragma once

// What a recurrent layer does to each token before and after its scan.

#include "core/kernels/cpu/recurrent_routines.h"
#include "core/kernels/cpu/simd/activation.h"

namespace conclave::cpu {
namespace {

// Calls body(type, taps), with constants for the usual values.
template <class Body>
CONCLAVE_PORTABLE void with_known_form(const Convolution& conv, Body body) {
  if (conv.taps != 4) return body(conv.input.type, conv.taps);
  conv.input.type == Type::bf16 ? body(Type::bf16, 4) : body(Type::fp32, 4);
}

// The rows that meet the taps at one token.
struct Window {
  const void* rows[most_taps] = {};

  CONCLAVE_PORTABLE Window(const Convolution& conv, int64_t taps, int64_t token) {
    static constexpr float zeros[most_recurrent_dim] = {};
    for (int64_t tap = 0; tap < taps; ++tap) {
      const int64_t source = token + tap - (taps - 1);
      if (source >= 0) {
        rows[tap] = conv.input.row(source);
      } else {
        rows[tap] =
            conv.history.data ? static_cast<const void*>(conv.history.row(token + tap)) : zeros;
      }
    }
  }

  [[nodiscard]] CONCLAVE_PORTABLE Vec sum(const Convolution& conv, Type type, int64_t taps,
                                          int64_t at, int64_t count) const {
    Vec total = load(conv.weights, taps * conv.width + at, count);
    for (int64_t tap = 0; tap < taps; ++tap)
      total += load(conv.weights, tap * conv.width + at, count) * load(rows[tap], type, at, count);
    return total;
  }
};

[[gnu::flatten]] inline void convolve(const Convolution& given, Range tokens, float* out) {
  const Convolution conv = given;
  with_known_form(conv, [&](Type type, int64_t taps) {
    for (int64_t token = tokens.begin; token < tokens.end; ++token, out += conv.width) {
      prefetch_ahead(conv.input, token, conv.length, conv.width);
      const Window window(conv, taps, token);
      for_each_vector(conv.width, [&](int64_t at, int64_t count) {
        store(out, at, window.sum(conv, type, taps, at, count), count);
      });
      for_each_vector(conv.width, [&](int64_t at, int64_t count) {
        const Vec x = load(out, at, count);
        store(out, at, x * sigmoid_for(type, x), count);
      });
    }
  });
}

[[gnu::flatten]] inline void convolve_backward(const Convolution& given, const Matrix& gradient,
                                               float* d_weights) {
  const Convolution conv = given;
  const int64_t width = conv.width;
  // The gradients before the SiLU of the last tokens visited, by their number modulo most_taps.
  alignas(cache_line) float d_sums[most_taps][most_recurrent_dim + 16] = {};
  with_known_form(conv, [&](Type type, int64_t taps) {
    for (int64_t token = conv.length - 1; token >= 0; --token) {
      if (constexpr int64_t distance = 12; token >= distance) {
        prefetch(conv.input.row(token - distance), width * size_of(type));
        prefetch(gradient.row(token - distance), width * size_of(type));
      }
      const Window window(conv, taps, token);
      char* row = gradient.row(token);
      float* own = d_sums[token % most_taps];
      for_each_vector(width, [&](int64_t at, int64_t count) {
        store(own, at, window.sum(conv, type, taps, at, count));
      });
      for_each_vector(width, [&](int64_t at, int64_t count) {
        const Vec slope = curve(Activation::swiglu, type, load(own, at)).slope;
        store(own, at, load(row, type, at, count) * slope);
      });
      const float* later[most_taps] = {};
      for (int64_t tap = 0; tap < taps; ++tap)
        later[tap] = d_sums[(token + taps - 1 - tap) % most_taps];
      for_each_vector(width, [&](int64_t at, int64_t count) {
        Vec d_input{};
        for (int64_t tap = 0; tap < taps; ++tap)
          d_input += load(conv.weights, tap * width + at, count) * load(later[tap], at);
        store(row, type, at, d_input, count);
      });
      if (!d_weights) continue;
      for_each_vector(width, [&](int64_t at, int64_t count) {
        const Vec d_sum = load(own, at);
        for (int64_t tap = 0; tap <= taps; ++tap) {
          float* sums = d_weights + tap * width;
          const Vec input = tap < taps ? load(window.rows[tap], type, at, count) : splat(1);
          store(sums, at, load(sums, at, count) + d_sum * input, count);
        }
      });
    }
  });
}

CONCLAVE_PORTABLE float dot_of(const float* a, const float* b, int64_t size) {
  Vec sum{};
  for_each_vector(
      size, [&](int64_t at, int64_t count) { sum += load(a, at, count) * load(b, at, count); });
  return sum_of(sum);
}

[[gnu::flatten]] inline void set_length(float* rows, int64_t count, int64_t width, float length,
                                        float* factors) {
  for (int64_t i = 0; i < count; ++i) {
    const float* row = rows + i * width;
    factors[i] = length / __builtin_sqrtf(dot_of(row, row, width) + unit_length_eps);
  }
  for (int64_t i = 0; i < count; ++i, rows += width) {
    const float factor = factors[i];
    for_each_vector(width, [&](int64_t at, int64_t filled) {
      store(rows, at, load(rows, at, filled) * factor, filled);
    });
  }
}

[[gnu::flatten]] inline void set_length_backward(const ScaledRows& result, int64_t count,
                                                 int64_t width, float length, float* gradient) {
  for (int64_t i = 0; i < count; ++i, gradient += width) {
    const float* row = result.rows + i * width;
    const float along = dot_of(row, gradient, width) / (length * length);
    const float factor = result.factors[i];
    for_each_vector(width, [&](int64_t at, int64_t filled) {
      store(gradient, at, (load(gradient, at, filled) - load(row, at, filled) * along) * factor,
            filled);
    });
  }
}

// Calls body(type, is_delta, row, first column, first element of gamma) for each group of `rows`.
template <class Body>
CONCLAVE_PORTABLE void for_each_norm_group(const GatedNorm& norm, Range rows, Body body) {
  const RecurrentShape& shape = norm.shape;
  const int64_t size = shape.norm_group();
  const auto run = [&](Type type, bool is_delta) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const Matrix upcoming = norm.gate.from(smaller(row + 2, rows.end - 1));
      for (int64_t column = 0; column < shape.value_width(); column += size) {
        prefetch(upcoming.from(0, column).data, smaller(size, 512) * size_of(type));
        body(type, is_delta, row, column, is_delta ? 0 : column);
      }
    }
  };
  const auto run_in = [&](Type type) { shape.is_delta() ? run(type, true) : run(type, false); };
  norm.raw.type == Type::bf16 ? run_in(Type::bf16) : run_in(Type::fp32);
}

CONCLAVE_PORTABLE float inverse_rms(Vec squares, int64_t size, float eps) {
  return 1 / __builtin_sqrtf(sum_of(squares) / static_cast<float>(size) + eps);
}

[[gnu::flatten]] inline void gated_norm(const GatedNorm& given, Range rows, const Matrix& out) {
  const GatedNorm norm = given;
  const int64_t size = norm.shape.norm_group();
  const auto group = [&](Type type, bool is_delta, int64_t row, int64_t column, int64_t gamma) {
    const char* raw = norm.raw.row(row);
    const char* gate = norm.gate.row(row);
    char* result = out.row(row);
    Vec squares{};
    for_each_vector(size, [&](int64_t at, int64_t count) {
      const Vec o = load(raw, type, column + at, count);
      const Vec z = load(gate, type, column + at, count);
      const Vec gated = o * z * sigmoid_for(type, z);
      squares += is_delta ? o * o : gated * gated;
      store(norm.scratch, at, gated, count);
    });
    const float factor = inverse_rms(squares, size, norm.eps);
    for_each_vector(size, [&](int64_t at, int64_t count) {
      store(result, type, column + at,
            load(norm.scratch, at, count) * factor * load(norm.gamma, gamma + at, count), count);
    });
  };
  for_each_norm_group(norm, rows, group);
}

// Under both rules the output is o·SiLU(gate)·gamma / rms(x), where x is o or o·SiLU(gate).
[[gnu::flatten]] inline void gated_norm_backward(const GatedNorm& given, Range rows,
                                                 const Matrix& d_out, const Matrix& d_raw,
                                                 const Matrix& d_gate, float* d_gamma) {
  const GatedNorm norm = given;
  const int64_t size = norm.shape.norm_group();
  const auto group = [&](Type type, bool is_delta, int64_t row, int64_t column, int64_t gamma) {
    const char* raw = norm.raw.row(row);
    const char* gate = norm.gate.row(row);
    const char* d_result = d_out.row(row);
    char* d_o = d_raw.row(row);
    char* d_z = d_gate.row(row);
    for_each_vector(size, [&](int64_t at, int64_t count) {
      store(norm.scratch, at, sigmoid_for(type, load(gate, type, column + at, count)), count);
    });
    Vec squares{};
    Vec products{};
    for_each_vector(size, [&](int64_t at, int64_t count) {
      const Vec o = load(raw, type, column + at, count);
      const Vec gated = o * load(gate, type, column + at, count) * load(norm.scratch, at, count);
      squares += is_delta ? o * o : gated * gated;
      products +=
          gated * load(d_result, type, column + at, count) * load(norm.gamma, gamma + at, count);
    });
    const float factor = inverse_rms(squares, size, norm.eps);
    const float along = sum_of(products) * factor * factor * factor / static_cast<float>(size);
    for_each_vector(size, [&](int64_t at, int64_t count) {
      const Vec o = load(raw, type, column + at, count);
      const Vec sigmoid = load(norm.scratch, at, count);
      const Vec silu = load(gate, type, column + at, count) * sigmoid;
      const Vec d_scaled = load(d_result, type, column + at, count) * factor;
      Vec d_gated = d_scaled * load(norm.gamma, gamma + at, count);
      if (!is_delta) d_gated -= o * silu * along;
      store(d_o, type, column + at, is_delta ? d_gated * silu - o * along : d_gated * silu, count);
      store(d_z, type, column + at, d_gated * o * (sigmoid + silu * (1.0F - sigmoid)), count);
      store(d_gamma, gamma + at, load(d_gamma, gamma + at, count) + d_scaled * o * silu, count);
    });
  };
  for_each_norm_group(norm, rows, group);
}

}  // namespace
}  // namespace conclave::cpu
