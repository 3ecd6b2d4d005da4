#pragma once

// The parts of a chunk's scan that are not whole matrix products, and the step of a single token.

#include "core/kernels/cpu/recurrent_routines.h"
#include "core/kernels/cpu/simd/vector.h"

namespace conclave::cpu {
namespace {

// Smaller values count as zero, since many CPUs are slow on the subnormal numbers that they lead
// to.
constexpr float least_decay = 1e-18F;
constexpr float least_state = 1e-30F;

CONCLAVE_PORTABLE Vec unless_below(float least, Vec value) {
  return floats_of(bits_of(value) & 0x7fffffff) < least ? Vec{} : value;
}

// Decays are running products. Differences of summed logarithms would lose a weak fade that follows
// a strong one.
[[gnu::flatten]] inline void weigh_chunk(const ChunkWeights& given) {
  const ChunkWeights chunk = given;
  const int64_t tokens = chunk.tokens;
  float since = 1;
  float until = 1;
  for (int64_t t = 0, back = tokens - 1; t < tokens; ++t, --back) {
    chunk.to_end[back] = until;
    since *= chunk.fades[t];
    until *= chunk.fades[back];
    if (since < least_decay) since = 0;
    if (until < least_decay) until = 0;
    chunk.from_start[t] = since;
  }
  if (!chunk.scores) return;
  for_each_vector(tokens, [&](int64_t at, int64_t count) {
    Vec decay{};
    for (int64_t t = at; t < tokens; ++t) {
      const int64_t entry = t * scan_chunk + at;
      decay = unless_below(least_decay, decay * chunk.fades[t]);
      if (chunk.strengths) {
        const Vec overlap = load(chunk.scores, tokens * scan_chunk + entry, count);
        store(chunk.corrections, entry, decay * overlap * -chunk.strengths[t]);
      }
      decay = lane_numbers() == static_cast<int>(t - at) ? splat(1) : decay;
      store(chunk.decays, entry, decay);
      store(chunk.reads, entry, decay * load(chunk.scores, entry, count));
    }
  });
}

// A fade's gradient sums just the terms that pass through it, so nothing has to cancel.
[[gnu::flatten]] inline void weigh_chunk_backward(const ChunkWeights& given,
                                                  const ChunkGradients& gradients) {
  const ChunkWeights chunk = given;
  const ChunkGradients found = gradients;
  const int64_t tokens = chunk.tokens;
  for_each_vector(tokens, [&](int64_t at, int64_t count) {
    Vec passing = load(found.d_to_end, at, count);  // from each token s, to t or beyond
    for (int64_t t = tokens - 1; t >= at; --t) {
      const int64_t entry = t * scan_chunk + at;
      const Vec decay = load(chunk.decays, entry);
      const Vec d_read = load(found.d_weights, entry, count);
      passing += d_read * load(chunk.reads, entry);
      store(found.d_scores, entry, load(found.d_scores, entry) + d_read * decay);
      if (chunk.strengths) {
        const int64_t below = tokens * scan_chunk + entry;
        const Vec d_correction = first(t - at, load(found.d_weights, below, count));
        passing += d_correction * load(chunk.corrections, entry);
        store(found.d_scores, below,
              load(found.d_scores, below) - d_correction * decay * chunk.strengths[t]);
      }
      found.d_log_fades[t] += sum_of(first(t - at, passing));
    }
  });
}

// Some vectors of a row, which stay in registers. Only a strip of one vector may be partial.
template <int Vectors>
struct Strip {
  static constexpr int size = Vectors;

  int64_t at;
  int64_t count;

  // Calls body(vector, offset, count).
  template <class Body>
  CONCLAVE_PORTABLE void each(Body body) const {
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) body(v, at + v * lanes, Vectors == 1 ? count : lanes);
  }
};

template <int Vectors = 8, class Body>
CONCLAVE_PORTABLE void for_each_strip(int64_t width, Body body, int64_t at = 0) {
  if constexpr (Vectors == 1) {
    for (; at < width; at += lanes) body(Strip<1>{at, width - at});
  } else {
    for (; at + Vectors * lanes <= width; at += Vectors * lanes) body(Strip<Vectors>{at, lanes});
    for_each_strip<Vectors / 2>(width, body, at);
  }
}

[[gnu::flatten]] inline void add_triangular(const float* square, Reach reach, const float* source,
                                            float* target, int64_t count, int64_t width) {
  // Both reaches start from the row that needs no other.
  const bool is_earlier = reach == Reach::earlier;
  const int64_t start = is_earlier ? 0 : count - 1;
  const int64_t row_step = is_earlier ? width : -width;
  const int64_t source_step = is_earlier ? 1 : -scan_chunk;
  const int64_t target_step = is_earlier ? scan_chunk : -1;
  square += start * (scan_chunk + 1);
  source += start * width;
  target += start * width;
  for_each_strip(width, [&](auto strip) {
    for (int64_t t = 0; t < count; ++t) {
      float* own = target + t * row_step;
      Vec sums[strip.size];
      strip.each([&](int v, int64_t at, int64_t filled) { sums[v] = load(own, at, filled); });
      for (int64_t s = 0; s <= t; ++s) {
        const float weight = square[t * target_step + s * source_step];
        const float* other = source + s * row_step;
        strip.each([&](int v, int64_t at, int64_t filled) {
          sums[v] += load(other, at, filled) * weight;
        });
      }
      strip.each([&](int v, int64_t at, int64_t filled) { store(own, at, sums[v], filled); });
    }
  });
}

[[gnu::flatten]] inline void combine(const ScaledRows& a, const ScaledRows& b, float* out,
                                     int64_t count, int64_t width) {
  for (int64_t i = 0; i < count; ++i, out += width) {
    const float* row = a.rows + i * width;
    const float factor = a.factors[i];
    if (b.rows) {
      const float* other = b.rows + i * width;
      const float other_factor = b.factors[i];
      for_each_vector(width, [&](int64_t at, int64_t filled) {
        store(out, at, load(row, at, filled) * factor + load(other, at, filled) * other_factor,
              filled);
      });
    } else {
      for_each_vector(width, [&](int64_t at, int64_t filled) {
        store(out, at, load(row, at, filled) * factor, filled);
      });
    }
  }
}

[[gnu::flatten]] inline void fade(const float* state, float factor, float* out, int64_t size) {
  for_each_vector(size, [&](int64_t at, int64_t count) {
    store(out, at, unless_below(least_state, load(state, at, count) * factor), count);
  });
}

// The state's columns are independent, so a strip of them is still in the cache for its update.
[[gnu::flatten]] inline void step(const TokenStep& given, float* state, float* out) {
  const TokenStep token = given;
  const int64_t width = token.shape.value_dim;
  for_each_strip<registers / 4>(width, [&](auto strip) {
    Vec written[strip.size] = {};
    for (int64_t i = 0; token.shape.is_delta() && i < token.shape.key_dim; ++i) {
      strip.each([&](int v, int64_t at, int64_t count) {
        written[v] += load(state + i * width, at, count) * token.key[i];
      });
    }
    strip.each([&](int v, int64_t at, int64_t count) {
      written[v] = (load(token.value, at, count) - written[v] * token.fade) * token.strength;
    });
    Vec sums[strip.size] = {};
    for (int64_t i = 0; i < token.shape.key_dim; ++i) {
      float* row = state + i * width;
      const float key = token.key[i];
      const float query = token.query[i];
      strip.each([&](int v, int64_t at, int64_t count) {
        const Vec updated = load(row, at, count) * token.fade + written[v] * key;
        store(row, at, updated, count);
        sums[v] += updated * query;
      });
    }
    strip.each([&](int v, int64_t at, int64_t count) { store(out, at, sums[v], count); });
  });
}

}  // namespace
}  // namespace conclave::cpu
