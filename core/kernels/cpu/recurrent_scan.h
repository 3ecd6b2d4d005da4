#pragma once

// One task of the CPU's recurrent kernel: the scan of one document by some heads that share their
// queries and keys. It convolves its own channels as it goes, and runs on the calling thread.

#include "core/kernels/cpu/kernels.h"
#include "core/kernels/cpu/recurrent_routines.h"

namespace conclave::cpu {

constexpr int64_t heads_per_scan = 4;  // at most

struct ScanTask {
  const Routines& simd;
  const RecurrentCall& call;
  Matrix projected;  // here and below, matrices have all N tokens and all heads
  Range tokens;
  Range heads;
};

struct ScanRecord {
  Matrix raw;     // [N, H·value_dim]: o
  Matrix writes;  // likewise u; only for the delta rule
  float* states;  // [(N - 1) / saved_state_interval, H, key_dim, value_dim]
};

// Those of the channels are after the convolution and its SiLU.
struct ScanGradients {
  Matrix projected;  // on entry, the values' columns hold the gradient of o
  Matrix queries;    // [N, key_width], as is the next; this task's share
  Matrix keys;
  float* log_rate;  // [H], as are the next two; they are added to
  float* decay_bias;
  float* skip;
};

void scan_forward(const ScanTask& task, const ScanRecord& record);
void scan_backward(const ScanTask& task, const ScanRecord& record, const ScanGradients& gradients);
// Goes on from `state`. It updates the memory, and leaves the history to the caller.
void scan_onward(const ScanTask& task, const RecurrentState& state, const Matrix& raw);

// The convolution of some channels over `tokens`. `weights` has room for a copy of theirs.
Convolution convolution_of(const RecurrentCall& call, Range channels, const Matrix& projected,
                           Range tokens, float* weights);

}  // namespace conclave::cpu
