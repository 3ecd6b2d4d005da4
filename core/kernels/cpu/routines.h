#pragma once

// The single-threaded inner loops of the CPU kernels. simd/ implements them once, and is compiled
// for each instruction set. Unless a comment says otherwise a Matrix may be fp32 or bf16.

#include "core/kernels/cpu/matrix.h"
#include "core/kernels/ops/adamw_spec.h"
#include "core/kernels/warp/router_backward.h"
#include "core/kernels/warp/router_forward.h"
#include "core/options.h"

namespace conclave::cpu {

struct Range {
  int64_t begin;
  int64_t end;

  [[nodiscard]] CONCLAVE_PORTABLE int64_t size() const { return end - begin; }
};

struct NormArgs {
  int64_t width;
  const float* gamma;
  float eps;
  Dropout dropout;
};

// The arguments of QK norm and RoPE for one head of one sequence. Row i is position i.
struct HeadArgs {
  int64_t length;
  int64_t head_dim;
  const float* gamma;  // may be null
  const float* rope;   // may be null
  float eps;
  float scale;       // multiplies the result
  int64_t rope_dim;  // how many of a head's first elements RoPE turns
};

// A block of fp32 attention scores, with a row for each of `positions` and a column for each key
// from `first_key` to positions.end. The keys that a row does not see are set to zero.
struct ScoreBlock {
  float* scores;
  int64_t stride;
  Range positions;
  int64_t first_key;
  int64_t window;     // 0: none
  const float* sink;  // the head's, or null

  [[nodiscard]] CONCLAVE_PORTABLE int64_t columns() const { return positions.end - first_key; }
  [[nodiscard]] CONCLAVE_PORTABLE Range visible_columns(int64_t position) const {
    const int64_t first = window > 0 && position >= window ? position - window + 1 : 0;
    return {first - first_key, position + 1 - first_key};
  }
};

struct ActivationArgs {
  Activation activation;
  int64_t rows;
  int64_t width;       // F
  Matrix hidden;       // [rows, F], or [rows, 2F] if gated
  const float* gates;  // [rows]
};

struct AdamWArgs {
  AdamWSpec spec;
  AdamWStep step;
  float grad_scale;
  Matrix grad;  // one row, fp32 or exact
  void* value;  // the rest is as in AdamWShard
  int16_t* low_bits;
  Type moment_type;
  void* first_moment;
  void* second_moment;
  RoundingSite site;
};

// The inner loops as compiled for one instruction set.
struct Routines {
  const char* name;
  int64_t tile_rows;
  int64_t panel_width;

  void (*pack)(const Matrix& right, int64_t depth, int64_t columns, const Packed& target);
  // out = addend + left·right, for a depth of at most max_depth_words. `addend.data` may be null.
  // If `out` is an exact sum, the product is added to it and `addend` is ignored.
  void (*multiply)(const Matrix& left, const Packed& right, const Matrix& addend, const Matrix& out,
                   const GemmShape& extent, PrefetchRange& ahead);

  // sum = residual + dropout(branch); out = norm(sum). `residual` may be null.
  void (*add_and_norm)(const NormArgs& args, Range rows, const float* residual,
                       const Matrix& branch, float* sum, const Matrix& out);
  void (*add_and_norm_backward)(const NormArgs& args, Range rows, const Matrix& d_out,
                                const float* sum, float* d_sum, const Matrix& d_branch,
                                float* d_gamma);

  // Applies QK norm, RoPE and the scale. `out` and `d_out` are contiguous fp32, and the backward
  // pass overwrites `d_out`.
  void (*prepare_head)(const HeadArgs& args, const Matrix& in, float* out);
  void (*prepare_head_backward)(const HeadArgs& args, const Matrix& in, float* d_out,
                                const Matrix& d_in, float* d_gamma);

  // Causal softmax, in place. Writes each row's logsumexp to log_sums[position].
  void (*softmax)(const ScoreBlock& block, float* log_sums);
  // In place, replaces the scores by probabilities, and the probabilities' gradient in `gradients`
  // by the scores' gradient. Returns the sink's gradient.
  float (*softmax_backward)(const ScoreBlock& block, const float* log_sums, float* gradients);

  // out = gate · activation(hidden), as contiguous fp32.
  void (*activate)(const ActivationArgs& args, float* out);
  // On entry `work` holds the gradient of `activate`'s output, and on return that output,
  // recomputed. `hidden` is overwritten with its gradient.
  void (*activate_backward)(const ActivationArgs& args, float* work, float* d_gates);

  void (*route)(const warp::RouterForward& stage, int64_t block);
  void (*route_backward)(const warp::RouterBackward& stage, int64_t block);

  // out = exp(row - max(row)). Stores that maximum, and returns the sum of `out`.
  float (*exponentiate)(const float* row, int64_t size, void* out, Type type, float* maximum);
  void (*scale)(void* row, Type type, int64_t size, float factor);
  // target = the sum of `count` rows, in order.
  void (*gather_sum)(const char* const* rows, int64_t count, Type type, int64_t width,
                     void* target);
  // Adds the first row of `source` to the first row of `target`, which is fp32 or an exact sum.
  void (*add)(const Matrix& source, const Matrix& target, int64_t size);

  // Adds the squares of one row to sums[0], or for an exact row to one sum per entry of
  // `square_units`.
  void (*sum_of_squares)(const Matrix& values, int64_t size, double* sums);
  void (*adamw)(const AdamWArgs& args, Range range);
};

}  // namespace conclave::cpu
