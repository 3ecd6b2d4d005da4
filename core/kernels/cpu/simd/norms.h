#pragma once

// RMSNorm, on the residual stream and on attention heads.

#include "core/kernels/cpu/routines.h"
#include "core/kernels/cpu/simd/vector.h"

namespace conclave::cpu {
namespace {

constexpr int64_t rows_ahead = 2;  // of the residual stream, to prefetch

CONCLAVE_PORTABLE float inverse_rms(Vec squares, int64_t width, float eps) {
  return 1.0F / __builtin_sqrtf(sum_of(squares) / static_cast<float>(width) + eps);
}

CONCLAVE_PORTABLE Vec drop(const NormArgs& args, int64_t row, int64_t column, Vec values) {
  values *= args.dropout.gain;
  if (args.dropout.probability == 0) return values;
  const uint64_t key = args.dropout.random.key();
  const uint64_t counter = args.dropout.random.counter(row, args.width, column);
  float factors[lanes];
#pragma omp simd
  for (int lane = 0; lane < lanes; ++lane) {
    factors[lane] = dropout_factor(key, counter + lane, args.dropout.probability);
  }
  return values * load(factors, 0);
}

// RMSNorm's backward pass for one row. Passes the gradient of x to emit(offset, count, values), and
// adds the gradient of gamma to `d_gamma`.
template <class Emit>
CONCLAVE_PORTABLE void norm_backward(const void* x, Type x_type, const void* d_y, Type d_y_type,
                                     const float* gamma, int64_t width, float eps, float* d_gamma,
                                     Emit emit) {
  Vec squares{};
  Vec overlap{};
  for_each_vector(width, [&](int64_t at, int64_t count) {
    const Vec values = load(x, x_type, at, count);
    squares += values * values;
    overlap += values * load(d_y, d_y_type, at, count) * load(gamma, at, count);
  });
  const float inverse = inverse_rms(squares, width, eps);
  const float along_x = sum_of(overlap) * inverse / static_cast<float>(width);
  for_each_vector(width, [&](int64_t at, int64_t count) {
    const Vec unit = load(x, x_type, at, count) * inverse;
    const Vec upstream = load(d_y, d_y_type, at, count);
    store(d_gamma, at, load(d_gamma, at, count) + upstream * unit, count);
    emit(at, count, (upstream * load(gamma, at, count) - unit * along_x) * inverse);
  });
}

[[gnu::flatten]] inline void add_and_norm(const NormArgs& shared, Range rows, const float* residual,
                                          const Matrix& branch, float* sum, const Matrix& out) {
  const NormArgs args = shared;  // a copy, which the stores cannot alias
  const Type type = out.type;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t start = row * args.width;
    const char* source = branch.row(row);
    char* target = out.row(row);
    if (const int64_t next = row + rows_ahead; next < rows.end) {
      prefetch(branch.row(next), args.width * size_of(type));
      if (residual) prefetch(residual + next * args.width, args.width * size_of(Type::fp32));
    }
    Vec squares{};
    for_each_vector(args.width, [&](int64_t at, int64_t count) {
      Vec values = drop(args, row, at, load(source, type, at, count));
      if (residual) values += load(residual, start + at, count);
      store(sum, start + at, values, count);
      squares += values * values;
    });
    const float inverse = inverse_rms(squares, args.width, args.eps);
    for_each_vector(args.width, [&](int64_t at, int64_t count) {
      store(target, type, at, load(sum, start + at, count) * inverse * load(args.gamma, at, count),
            count);
    });
  }
}

[[gnu::flatten]] inline void add_and_norm_backward(const NormArgs& shared, Range rows,
                                                   const Matrix& d_out, const float* sum,
                                                   float* d_sum, const Matrix& d_branch,
                                                   float* d_gamma) {
  const NormArgs args = shared;
  const Type type = d_out.type;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t start = row * args.width;
    char* target = d_branch.row(row);
    if (const int64_t next = row + rows_ahead; next < rows.end) {
      prefetch(d_out.row(next), args.width * size_of(type));
      prefetch(sum + next * args.width, args.width * size_of(Type::fp32));
      prefetch(d_sum + next * args.width, args.width * size_of(Type::fp32));
    }
    norm_backward(sum + start, Type::fp32, d_out.row(row), type, args.gamma, args.width, args.eps,
                  d_gamma, [&](int64_t at, int64_t count, Vec share) {
                    const Vec total = load(d_sum, start + at, count) + share;
                    store(d_sum, start + at, total, count);
                    store(target, type, at, drop(args, row, at, total), count);
                  });
  }
}

// RoPE: rotates each pair (i, i + d/2) of the first d elements by the position's angle. A
// `direction` of -1 gives the inverse rotation.
CONCLAVE_PORTABLE void rotate(const HeadArgs& args, int64_t position, float direction, float* row) {
  if (!args.rope) return;
  const int64_t half = args.rope_dim / 2;
  const float* angles = args.rope + position * args.rope_dim;
  for_each_vector(half, [&](int64_t at, int64_t count) {
    const Vec cosine = load(angles, at, count);
    const Vec sine = load(angles, half + at, count) * direction;
    const Vec low = load(row, at, count);
    const Vec high = load(row, half + at, count);
    store(row, at, low * cosine - high * sine, count);
    store(row, half + at, high * cosine + low * sine, count);
  });
}

// Calls run(args, type). For the usual heads both are constants, so that a row's loops unroll.
template <class Run>
CONCLAVE_PORTABLE void with_head_constants(HeadArgs args, Type type, Run run) {
  const bool is_usual = type == Type::bf16 && (!args.rope || args.rope_dim == args.head_dim);
  const auto with_size = [&](int64_t size) {
    args.head_dim = args.rope_dim = size;
    run(args, Type::bf16);
  };
  if (is_usual && args.head_dim == 64) return with_size(64);
  if (is_usual && args.head_dim == 128) return with_size(128);
  run(args, type);
}

CONCLAVE_PORTABLE void prepare_rows(const HeadArgs args, Type type, Range rows, const Matrix in,
                                    float* out) {
  for (int64_t position = rows.begin; position < rows.end; ++position, out += args.head_dim) {
    const char* source = in.row(position);
    prefetch_ahead(in, position, args.length, args.head_dim);
    float factor = args.scale;
    if (args.gamma) {
      Vec squares{};
      for_each_vector(args.head_dim, [&](int64_t at, int64_t count) {
        const Vec values = load(source, type, at, count);
        squares += values * values;
      });
      factor *= inverse_rms(squares, args.head_dim, args.eps);
    }
    for_each_vector(args.head_dim, [&](int64_t at, int64_t count) {
      const Vec values = load(source, type, at, count) * factor;
      store(out, at, args.gamma ? values * load(args.gamma, at, count) : values, count);
    });
    rotate(args, position, 1, out);
  }
}

CONCLAVE_PORTABLE void prepare_rows_backward(const HeadArgs args, Type type, Range rows,
                                             const Matrix in, float* d_out, const Matrix d_in,
                                             float* d_gamma) {
  for (int64_t position = rows.begin; position < rows.end; ++position, d_out += args.head_dim) {
    char* target = d_in.row(position);
    prefetch_ahead(d_in, position, args.length, args.head_dim);
    if (args.gamma) prefetch_ahead(in, position, args.length, args.head_dim);
    const auto emit = [&](int64_t at, int64_t count, Vec values) {
      store(target, type, at, values, count);
    };
    rotate(args, position, -1, d_out);
    for_each_vector(args.head_dim, [&](int64_t at, int64_t count) {
      const Vec values = load(d_out, at, count) * args.scale;
      args.gamma ? store(d_out, at, values, count) : emit(at, count, values);
    });
    if (args.gamma) {
      norm_backward(in.row(position), type, d_out, Type::fp32, args.gamma, args.head_dim, args.eps,
                    d_gamma, emit);
    }
  }
}

[[gnu::flatten]] inline void prepare_head(const HeadArgs& args, Range rows, const Matrix& in,
                                          float* out) {
  with_head_constants(args, in.type, [&](const HeadArgs& known, Type type) {
    prepare_rows(known, type, rows, in, out);
  });
}

[[gnu::flatten]] inline void prepare_head_backward(const HeadArgs& args, Range rows,
                                                   const Matrix& in, float* d_out,
                                                   const Matrix& d_in, float* d_gamma) {
  with_head_constants(args, in.type, [&](const HeadArgs& known, Type type) {
    prepare_rows_backward(known, type, rows, in, d_out, d_in, d_gamma);
  });
}

}  // namespace
}  // namespace conclave::cpu
