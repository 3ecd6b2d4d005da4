#pragma once

// The single-threaded inner loops of the CPU kernels. simd/ implements them once, and is compiled
// for each instruction set. Unless a comment says otherwise a Matrix may be fp32 or bf16.

#include "core/kernels/cpu/block_routines.h"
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

constexpr int64_t query_block = 64;  // a multiple of every panel_width

// Attention's fp32 scores for some keys and at most query_block queries, by their positions.
struct ScoreBlock {
  float* scores;  // [keys, query_block]
  Range keys;
  Range queries;
  int64_t window;  // 0: none
};

// A softmax over the blocks of keys so far. Each array has query_block entries.
struct RunningSoftmax {
  float* maxima;
  float* sums;     // of exp(score - maximum)
  float* factors;  // by which the last block has shrunk the earlier terms
};

// Those with a row for each key are [keys, query_block].
struct SoftmaxGradients {
  const float* log_sums;   // by query
  const float* means;      // by query: the dot product of its output with that output's gradient
  const float* d_weights;  // by key
  // The results, in the precision of `packed`, which gets the scores' gradient once more.
  void* weights;
  void* d_scores;
  Packed packed;
};

struct ActivationArgs {
  Activation activation;
  int64_t rows;
  int64_t width;       // F
  Matrix hidden;       // [rows, F], or [rows, 2F] if gated
  const float* gates;  // [rows]
};

struct GateArgs {
  const void* x;
  const void* logits;
  Type type;  // of the results too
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

struct RecurrentRoutines;

// The inner loops as compiled for one instruction set.
struct Routines {
  const char* name;
  int64_t tile_rows;
  int64_t panel_width;
  bool multiplies_bf16;  // if not, a product in bf16 is slower than one in fp32

  void (*pack)(const Matrix& right, int64_t depth, int64_t columns, const Packed& target);
  // out = addend + left·right, for a depth of at most max_depth_words. `addend.data` may be null.
  // If `out` is an exact sum, the product is added to it and `addend` is ignored.
  void (*multiply)(const Matrix& left, const Packed& right, const Matrix& addend, const Matrix& out,
                   const GemmShape& extent, const PrefetchRange& ahead);
  // The same for a few rows of any depth. `right` is transposed and not packed, and
  // `left` has its type. Its sums have another order, so it is null in reproducible mode.
  void (*multiply_few)(const Matrix& left, const Matrix& right, const Matrix& addend,
                       const Matrix& out, const GemmShape& extent);

  // sum = residual + dropout(branch); out = norm(sum). `residual` may be null.
  void (*add_and_norm)(const NormArgs& args, Range rows, const float* residual,
                       const Matrix& branch, float* sum, const Matrix& out);
  void (*add_and_norm_backward)(const NormArgs& args, Range rows, const Matrix& d_out,
                                const float* sum, float* d_sum, const Matrix& d_branch,
                                float* d_gamma);

  // Applies QK norm, RoPE and the scale to some positions. `out` and `d_out` are contiguous fp32
  // and hold only those. The backward pass overwrites `d_out`.
  void (*prepare_head)(const HeadArgs& args, Range rows, const Matrix& in, float* out);
  void (*prepare_head_backward)(const HeadArgs& args, Range rows, const Matrix& in, float* d_out,
                                const Matrix& d_in, float* d_gamma);

  // Takes one more block into a causal softmax, and packs exp(score - maximum) with the keys as
  // depth.
  void (*softmax)(const ScoreBlock& block, const RunningSoftmax& state, const Packed& powers);
  // The same, to the bit, for one query whose scores are a row. The powers replace them, in fp32.
  void (*softmax_row)(float* scores, int64_t count, Type precision, const RunningSoftmax& state);
  void (*softmax_backward)(const ScoreBlock& block, const SoftmaxGradients& args);
  // Multiplies [count, query_block] by a factor for each query.
  void (*scale_queries)(float* rows, int64_t count, const float* factors);
  // out[i] = a's row i · b's row i.
  void (*dot_rows)(const Matrix& a, const Matrix& b, int64_t rows, int64_t width, float* out);
  // Converts the type. `from` may be transposed.
  void (*copy)(const Matrix& from, const Matrix& to, int64_t rows, int64_t columns);

  // out = gate · activation(hidden), in the type of `hidden`.
  void (*activate)(const ActivationArgs& args, const Matrix& out);
  // On entry `work`, contiguous fp32, holds the gradient of `activate`'s output, and on return that
  // output, recomputed. `hidden` is overwritten with its gradient.
  void (*activate_backward)(const ActivationArgs& args, float* work, float* d_gates);
  // As in GateKernel, for a range of elements.
  void (*apply_gate)(const GateArgs& args, Range range, void* y);
  void (*apply_gate_backward)(const GateArgs& args, Range range, void* d_y, void* d_logits);

  void (*route)(const warp::RouterForward& stage, int64_t block);
  void (*route_backward)(const warp::RouterBackward& stage, int64_t block);

  // out = exp(row - max(row)). Stores that maximum, and returns the sum of `out`.
  float (*exponentiate)(const float* row, int64_t size, void* out, Type type, float* maximum);
  // row = cap · tanh(row / cap). The backward pass multiplies `d_row` by the slopes.
  void (*cap_logits)(float* row, int64_t size, float cap);
  void (*cap_logits_backward)(const float* capped, int64_t size, float cap, void* d_row, Type type);
  void (*scale)(void* row, Type type, int64_t size, float factor);
  // own = kept · own + added · other, where `own` is bf16.
  void (*blend)(void* own, float kept, const float* other, float added, int64_t size);
  // target = the sum of `count` rows, in order.
  void (*gather_sum)(const char* const* rows, int64_t count, Type type, int64_t width,
                     void* target);
  // Adds the first row of `source` to the first row of `target`, which is fp32 or an exact sum.
  void (*add)(const Matrix& source, const Matrix& target, int64_t size);

  // Adds the squares of one row to sums[0], or for an exact row to one sum per entry of
  // `square_units`.
  void (*sum_of_squares)(const Matrix& values, int64_t size, double* sums);
  void (*adamw)(const AdamWArgs& args, Range range);

  const BlockRoutines* blocks;
  const RecurrentRoutines* recurrent;
};

}  // namespace conclave::cpu
