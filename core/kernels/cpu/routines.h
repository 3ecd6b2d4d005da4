#pragma once

// The single-threaded inner loops of the CPU kernels. simd/ implements them once, and is compiled
// for each instruction set. Unless a comment says otherwise a Matrix may be fp32 or bf16.

#include "core/kernels/cpu/matrix.h"
#include "core/kernels/ops/adamw_spec.h"
#include "core/kernels/warp/router_backward.h"
#include "core/kernels/warp/router_forward.h"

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

// QK norm and RoPE on one head of one sequence. Row i is position i.
struct HeadArgs {
  int64_t length;
  int64_t head_dim;
  const float* gamma;  // may be null
  const float* rope;   // may be null
  float eps;
  float scale;  // of the result
};

// Rows of fp32 attention scores. Row i may see columns up to and including positions.begin + i,
// and the columns from there to positions.end are set to zero.
struct ScoreBlock {
  float* scores;
  int64_t stride;
  Range positions;
};

struct ActivationArgs {
  Activation activation;
  int64_t rows;
  int64_t width;       // F
  Matrix hidden;       // [rows, F], or [rows, 2F] for swiglu
  const float* gates;  // [rows]
};

struct AdamWArgs {
  AdamWSpec spec;
  AdamWStep step;
  float grad_scale;
  Matrix grad;  // one row, fp32 or exact
  float* master;
  float* first_moment;
  float* second_moment;
  void* bf16_copy;  // may be null
};

struct Routines {
  const char* name;
  int64_t tile_rows;
  int64_t panel_width;

  void (*pack)(const Matrix& right, int64_t depth, int64_t columns, const Packed& target);
  // out = addend + left·right, over at most max_depth_words. `addend.data` may be null.
  // `out` may also be exact, and is then its own addend.
  void (*multiply)(const Matrix& left, const Packed& right, const Matrix& addend, const Matrix& out,
                   const Extent& extent, Lookahead& ahead);

  // sum = residual + dropout(branch); out = norm(sum). `residual` may be null.
  void (*add_and_norm)(const NormArgs& args, Range rows, const float* residual,
                       const Matrix& branch, float* sum, const Matrix& out);
  void (*add_and_norm_backward)(const NormArgs& args, Range rows, const Matrix& d_out,
                                const float* sum, float* d_sum, const Matrix& d_branch,
                                float* d_gamma);

  // `out` and `d_out` are dense fp32; the backward pass overwrites `d_out`.
  void (*prepare_head)(const HeadArgs& args, const Matrix& in, float* out);
  void (*prepare_head_backward)(const HeadArgs& args, const Matrix& in, float* d_out,
                                const Matrix& d_in, float* d_gamma);

  // In place. Keeps each row's logsumexp, by position.
  void (*softmax)(const ScoreBlock& block, float* log_sums);
  // Turns scores into probabilities, and the probabilities' gradient into the scores'.
  void (*softmax_backward)(const ScoreBlock& block, const float* log_sums, float* gradients);

  // out = gate · activation(hidden), dense fp32.
  void (*activate)(const ActivationArgs& args, float* out);
  // Replaces `hidden` by its gradient, and the output's gradient in `work` by the output.
  void (*activate_backward)(const ActivationArgs& args, float* work, float* d_gates);

  void (*route)(const warp::RouterForward& stage, int64_t block);
  void (*route_backward)(const warp::RouterBackward& stage, int64_t block);

  // out = exp(row - its maximum). Returns the sum.
  float (*exponentiate)(const float* row, int64_t size, void* out, Type type, float* maximum);
  void (*scale)(void* row, Type type, int64_t size, float factor);
  // target = the sum of `count` rows, in order.
  void (*collect)(const char* const* rows, int64_t count, Type type, int64_t width, void* target);
  // Adds the first row of `source` to that of `target`, which is fp32 or exact.
  void (*add)(const Matrix& source, const Matrix& target, int64_t size);

  // Of one row. There is one sum, or for an exact row one for each of `square_units`.
  void (*sum_of_squares)(const Matrix& values, int64_t size, double* sums);
  void (*adamw)(const AdamWArgs& args, Range range);
};

}  // namespace conclave::cpu
