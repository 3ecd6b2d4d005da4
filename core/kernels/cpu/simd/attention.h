#pragma once

// Attention's work between its products. Scores have a row for each key and a lane for each query,
// so a softmax needs no sum across lanes, and its result is already a GEMM's packed operand.

#include "core/kernels/cpu/routines.h"
#include "core/kernels/cpu/simd/packing.h"

namespace conclave::cpu {
namespace {

// Sets the scores of the keys that a query does not see to minus infinity.
CONCLAVE_PORTABLE void mask_scores(const ScoreBlock& block) {
  const int64_t reach = block.window > 0 ? block.window : INT32_MAX;
  for (int64_t key = block.keys.begin; key < block.keys.end; ++key) {
    if (key <= block.queries.begin && block.queries.end - key <= reach) continue;
    float* row = block.scores + (key - block.keys.begin) * query_block;
    for (int64_t at = 0; at < query_block; at += lanes) {
      const Ints distance = lane_numbers() + static_cast<int32_t>(block.queries.begin + at - key);
      const auto is_seen = __builtin_bit_cast(Bits, distance) < static_cast<uint32_t>(reach);
      store(row, at, is_seen ? load(row, at) : splat(-__builtin_inff()));
    }
  }
}

// Calls values(key, row) to fill one panel's vectors for each key, and packs them.
template <Type Precision, class Values>
CONCLAVE_PORTABLE void pack_keys(int64_t keys, float* words, Values values) {
  for (int64_t key = 0; key < keys; key += values_per_word(Precision), words += panel_width) {
    Vec even[tile_vectors];
    Vec odd[tile_vectors] = {};
    values(key, even);
    if (Precision == Type::bf16 && key + 1 < keys) values(key + 1, odd);
#pragma GCC unroll 4
    for (int64_t v = 0; v < tile_vectors; ++v) {
      store(words, v * lanes, Precision == Type::bf16 ? interleave(even[v], odd[v]) : even[v]);
    }
  }
}

template <Type Precision>
CONCLAVE_PORTABLE void softmax_in(const ScoreBlock& block, const RunningSoftmax& state,
                                  const Packed& powers) {
  const int64_t keys = block.keys.size();
  for (int64_t first = 0; first < block.queries.size(); first += panel_width) {
    const float* scores = block.scores + first;
    Vec highest[tile_vectors];
    Vec sums[tile_vectors];
    for (int64_t v = 0; v < tile_vectors; ++v) highest[v] = load(state.maxima + first, v * lanes);
    for (int64_t key = 0; key < keys; ++key) {
#pragma GCC unroll 4
      for (int64_t v = 0; v < tile_vectors; ++v)
        highest[v] = max(load(scores + key * query_block, v * lanes), highest[v]);
    }
    for (int64_t v = 0; v < tile_vectors; ++v) {
      const int64_t at = first + v * lanes;
      const Vec factor = exp(load(state.maxima, at) - highest[v]);
      store(state.factors, at, factor);
      store(state.maxima, at, highest[v]);
      sums[v] = load(state.sums, at) * factor;
    }
    pack_keys<Precision>(
        keys, powers.words + first / panel_width * powers.panel_stride, [&](int64_t key, Vec* row) {
#pragma GCC unroll 4
          for (int64_t v = 0; v < tile_vectors; ++v) {
            row[v] = exp_for(Precision, load(scores + key * query_block, v * lanes) - highest[v]);
            sums[v] += row[v];
          }
        });
    for (int64_t v = 0; v < tile_vectors; ++v) store(state.sums + first, v * lanes, sums[v]);
  }
}

[[gnu::flatten]] inline void softmax(const ScoreBlock& block, const RunningSoftmax& state,
                                     const Packed& powers) {
  mask_scores(block);
  powers.precision == Type::bf16 ? softmax_in<Type::bf16>(block, state, powers)
                                 : softmax_in<Type::fp32>(block, state, powers);
}

[[gnu::flatten]] inline void softmax_row(float* scores, int64_t count, Type precision,
                                         const RunningSoftmax& state) {
  const Vec before = splat(*state.maxima);
  Vec highest = before;
  for_each_vector(count, [&](int64_t at, int64_t filled) {
    highest = max(first(filled, load(scores, at, filled), -__builtin_inff()), highest);
  });
  highest = splat(*state.maxima = max_of(highest));
  for_each_vector(count, [&](int64_t at, int64_t filled) {
    store(scores, at, exp_for(precision, load(scores, at, filled) - highest), filled);
  });
  *state.factors = exp(before - highest)[0];
  const volatile float shrunk = *state.sums * *state.factors;  // never fused with the next addition
  float sum = shrunk;
  for (int64_t key = 0; key < count; ++key) sum += scores[key];
  *state.sums = sum;
}

template <Type Precision>
CONCLAVE_PORTABLE void store_panel(void* rows, int64_t offset, const Vec* values) {
#pragma GCC unroll 2
  for (int64_t v = 0; v < tile_vectors; v += 2) {
    if constexpr (Precision == Type::bf16) {
      store(static_cast<float*>(rows), (offset + v * lanes) / 2, narrow(values[v], values[v + 1]));
    } else {
      store(static_cast<float*>(rows), offset + v * lanes, values[v]);
      store(static_cast<float*>(rows), offset + (v + 1) * lanes, values[v + 1]);
    }
  }
}

template <Type Precision>
CONCLAVE_PORTABLE void softmax_backward_in(const ScoreBlock block, const SoftmaxGradients args) {
  for (int64_t first = 0; first < block.queries.size(); first += panel_width) {
    Vec log_sums[tile_vectors];
    Vec means[tile_vectors];
    for (int64_t v = 0; v < tile_vectors; ++v) {
      const int64_t at = first + v * lanes;
      log_sums[v] = load(args.log_sums, at, block.queries.size() - at);
      means[v] = load(args.means, at, block.queries.size() - at);
    }
    float* words = args.packed.words + first / panel_width * args.packed.panel_stride;
    pack_keys<Precision>(block.keys.size(), words, [&](int64_t key, Vec* row) {
      const int64_t at = key * query_block + first;
      Vec weights[tile_vectors];
#pragma GCC unroll 4
      for (int64_t v = 0; v < tile_vectors; ++v) {
        weights[v] = exp_for(Precision, load(block.scores + at, v * lanes) - log_sums[v]);
        row[v] = weights[v] * (load(args.d_weights + at, v * lanes) - means[v]);
      }
      store_panel<Precision>(args.weights, at, weights);
      store_panel<Precision>(args.d_scores, at, row);
    });
  }
}

[[gnu::flatten]] inline void softmax_backward(const ScoreBlock& block,
                                              const SoftmaxGradients& args) {
  mask_scores(block);
  args.packed.precision == Type::bf16 ? softmax_backward_in<Type::bf16>(block, args)
                                      : softmax_backward_in<Type::fp32>(block, args);
}

[[gnu::flatten]] inline void scale_queries(float* rows, int64_t count, const float* factors) {
  for (int64_t at = 0; at < query_block; at += lanes) {
    const Vec factor = load(factors, at);
    for (int64_t row = 0; row < count; ++row)
      store(rows + row * query_block, at, load(rows + row * query_block, at) * factor);
  }
}

[[gnu::flatten]] inline void dot_rows(const Matrix& a, const Matrix& b, int64_t rows, int64_t width,
                                      float* out) {
  for (int64_t row = 0; row < rows; ++row) {
    prefetch_ahead(a, row, rows, width);
    prefetch_ahead(b, row, rows, width);
    Vec sum{};
    for_each_vector(width, [&](int64_t at, int64_t count) {
      sum += load(a.row(row), a.type, at, count) * load(b.row(row), b.type, at, count);
    });
    out[row] = sum_of(sum);
  }
}

[[gnu::flatten]] inline void copy(const Matrix& from, const Matrix& to, int64_t rows,
                                  int64_t columns) {
  const Matrix source = from;  // copies, which the stores cannot alias
  const Matrix target = to;
  if (!source.transposed) {
    for (int64_t row = 0; row < rows; ++row) {
      prefetch_ahead(source, row, rows, columns);
      for_each_vector(columns, [&](int64_t at, int64_t count) {
        store(target.row(row), target.type, at, load(source.row(row), source.type, at, count),
              count);
      });
    }
    return;
  }
  for_each_vector(columns, [&](int64_t column, int64_t across) {
    for (int64_t i = 0; i < lanes; ++i) prefetch_ahead(source, column + i, columns, rows);
    for_each_vector(rows, [&](int64_t row, int64_t down) {
      Vec block[lanes];
      for (int64_t i = 0; column == 0 && i < down; ++i)
        prefetch_ahead(target, row + i, rows, smaller(columns, 128));
#pragma GCC unroll 16
      for (int64_t i = 0; i < lanes; ++i)
        block[i] = load(source.row(column + smaller(i, across - 1)), source.type, row, down);
      transpose(block);
#pragma GCC unroll 16
      for (int64_t i = 0; i < lanes; ++i) {
        if (i < down) store(target.row(row + i), target.type, column, block[i], across);
      }
    });
  });
}

}  // namespace
}  // namespace conclave::cpu
