#pragma once

#include <vector>

#include "core/kernels/ops/document_layout.h"
#include "core/kernels/ops/recurrent_shape.h"

namespace conclave {

class Device;

// The shapes and small weights of one recurrent call. All these weights are fp32.
struct RecurrentCall {
  RecurrentShape shape;
  int64_t length;  // T; the N tokens are whole sequences
  // If set, it takes the place of sequences, and `length` is the longest document's.
  const DocumentLayout* documents = nullptr;
  Weight conv;        // [C, taps]; the last tap meets the current token
  Weight conv_bias;   // [C]; optional
  Weight log_rate;    // [H]: A_log
  Weight decay_bias;  // [H]: dt_bias
  Weight skip;        // [H]: Mamba's D; undefined for the delta rule
  Weight norm;        // delta: [value_dim], for every head; mamba: [H·value_dim]
  float eps;
  // A CPU's `extend` then has the bits of `forward`, if it starts at a multiple of scan_chunk.
  bool is_chunked = false;
};

// The result of the forward pass.
struct RecurrentOutput {
  Tensor output;              // [N, H·value_dim]
  std::vector<Tensor> saved;  // only the backward pass of the same kernel can read these
};

// All that a layer remembers of a sequence. Both are zero before its first token.
struct RecurrentState {
  Tensor history;  // [taps - 1, C] compute type: the convolution's last inputs, the oldest first
  Tensor memory;   // [H, key_dim, value_dim] fp32: each head's S
};

// All of Gated DeltaNet or Mamba-2 that lies between its two projections. `projected` is
// [N, projected_width()]. History and memory start at zero in each sequence or document.
//
// 1. Each channel passes through the causal convolution, and then SiLU, to give q, k and v.
// 2. With Δ = softplus(decay + decay_bias), a head's memory fades: S ← exp(−Δ·exp(log_rate))·S.
// 3. S ← S + k·uᵀ, and o = Sᵀq.
//      delta  k has length 1, q has length 1/√key_dim, and u = sigmoid(strength)·(v − Sᵀk)
//      mamba  u = Δ·v, and o gains skip·v
// 4. The output is RMS-normalised in groups of norm_group().
//      delta  RMSNorm(o)·norm·SiLU(gate)
//      mamba  RMSNorm(o·SiLU(gate))·norm
class RecurrentKernel {
 public:
  virtual ~RecurrentKernel() = default;

  [[nodiscard]] virtual RecurrentOutput forward(const Tensor& projected,
                                                const RecurrentCall& call) const = 0;

  // Returns the gradient of `projected`.
  [[nodiscard]] virtual Tensor backward(const Tensor& d_output, const Tensor& projected,
                                        const RecurrentOutput& result,
                                        const RecurrentCall& call) const = 0;

  // For generation: the output for the `call.length` next tokens of one sequence, which may be a
  // whole prompt. It updates `state` in place.
  [[nodiscard]] virtual Tensor extend(const Tensor& projected, const RecurrentCall& call,
                                      const RecurrentState& state) const = 0;
  // The same for one token of each of several sequences.
  [[nodiscard]] virtual Tensor step(const Tensor& projected, const RecurrentCall& call,
                                    const std::vector<RecurrentState>& states,
                                    const Device& device) const;
};

// The state before a sequence's first token. `activations` has the device and the compute type.
RecurrentState blank_state(const RecurrentShape& shape, const at::TensorOptions& activations);

}  // namespace conclave
