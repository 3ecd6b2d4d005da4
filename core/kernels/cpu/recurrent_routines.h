#pragma once

// The single-threaded inner loops of the recurrent kernel, as compiled for one instruction set.
// Rows that are given as plain floats are contiguous.

#include "core/kernels/cpu/routines.h"
#include "core/kernels/ops/recurrent_shape.h"

namespace conclave::cpu {

// The causal convolution of at most most_recurrent_dim channels of one document, and its SiLU.
struct Convolution {
  const float* weights;  // [taps + 1, width]: the bias is last
  int64_t taps;
  int64_t width;
  int64_t length;
  Matrix input;    // [length, width]
  Matrix history;  // [taps - 1, width] in the type of `input`; zero if it has no data
};

// How the tokens of a chunk act on each other in one head. The squares have rows of scan_chunk
// floats, and only their entries (t, s) with s ≤ t mean anything.
struct ChunkWeights {
  int64_t tokens;
  const float* fades;      // by token
  const float* strengths;  // by token; null for Mamba, which has no `corrections`
  const float* scores;     // q_t·k_s, and with strengths k_t·k_s in as many more rows
  // The results. If `scores` is null, the squares are left out.
  float* decays;       // the product of the fades after s, up to t
  float* reads;        // the share of u_s in o_t
  float* corrections;  // the share of u_s in u_t
  float* from_start;   // by token: what is left there of the state before the chunk
  float* to_end;       // by token: what is left of its write at the chunk's end
};

struct ChunkGradients {
  const float* d_weights;  // of `reads` and then `corrections`, laid out as the scores are
  const float* d_to_end;   // of the logarithms of `to_end`
  // These are added to.
  float* d_scores;
  float* d_log_fades;
};

// Which rows s a triangular square w adds to row t: those up to it, times w(t, s), or those from it
// on, times w(s, t).
enum class Reach : std::uint8_t { earlier, later };

// A factor for each of some rows.
struct ScaledRows {
  const float* rows = nullptr;
  const float* factors = nullptr;
};

// One token's visit to one head's state.
struct TokenStep {
  RecurrentShape shape;
  const float* query;
  const float* key;
  const float* value;
  float fade;
  float strength;
};

struct GatedNorm {
  RecurrentShape shape;
  const float* gamma;
  float eps;
  Matrix raw;  // o; it and `gate` are [N, H·value_dim], and have one type
  Matrix gate;
  float* scratch;  // norm_group() floats
};

struct RecurrentRoutines {
  void (*convolve)(const Convolution& conv, Range tokens, float* out);
  // Turns the gradient of the whole document's result into that of its input, in place, and adds to
  // `d_weights` unless that is null. There is no history.
  void (*convolve_backward)(const Convolution& conv, const Matrix& gradient, float* d_weights);

  // Gives each row this length, and stores the factors that did so.
  void (*set_length)(float* rows, int64_t count, int64_t width, float length, float* factors);
  // Turns the gradient of those rows into that of the original ones, in place.
  void (*set_length_backward)(const ScaledRows& result, int64_t count, int64_t width, float length,
                              float* gradient);

  void (*weigh_chunk)(const ChunkWeights& chunk);
  void (*weigh_chunk_backward)(const ChunkWeights& chunk, const ChunkGradients& gradients);

  // Adds a triangular product to `target`. If that is `source`, each row is finished before others
  // read it, which solves a triangular system. The diagonal must then be zero.
  void (*add_triangular)(const float* square, Reach reach, const float* source, float* target,
                         int64_t count, int64_t width);
  // out = a + b, where `b` may be empty and `out` may be either's rows.
  void (*combine)(const ScaledRows& a, const ScaledRows& b, float* out, int64_t count,
                  int64_t width);
  // out = factor·state, and zero where that is too small for fast arithmetic.
  void (*fade)(const float* state, float factor, float* out, int64_t size);
  // Updates `state`, and stores Sᵀq.
  void (*step)(const TokenStep& token, float* state, float* out);

  void (*gated_norm)(const GatedNorm& norm, Range rows, const Matrix& out);
  // Adds to `d_gamma`.
  void (*gated_norm_backward)(const GatedNorm& norm, Range rows, const Matrix& d_out,
                              const Matrix& d_raw, const Matrix& d_gate, float* d_gamma);
};

}  // namespace conclave::cpu
