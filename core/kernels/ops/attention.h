#pragma once

#include <vector>

#include "core/kernels/tensor.h"

namespace conclave {

// The shapes, options and norm weights of one attention call.
struct AttentionSpec {
  int64_t length;  // T; the N tokens are whole sequences
  int64_t heads;
  int64_t kv_heads;
  int64_t head_dim;
  Tensor rope;        // [at least T, h] fp32: h/2 cosines, then h/2 sines; optional
  Weight query_norm;  // [h] fp32; optional
  Weight key_norm;
  float eps;
  bool repeatable;  // asks for bit-identical results in every run, even if that is slower
};

// The result of attention's forward pass.
struct AttentionOutput {
  Tensor output;              // [N, H·h]
  std::vector<Tensor> saved;  // only the backward pass of the same kernel can read these
};

// Per-head RMSNorm and RoPE on queries and keys, then causal grouped-query attention. `qkv` is
// [N, (H + 2G)·h]: each row holds the queries, then the keys, then the values.
class AttentionKernel {
 public:
  virtual ~AttentionKernel() = default;

  [[nodiscard]] virtual AttentionOutput forward(const Tensor& qkv,
                                                const AttentionSpec& spec) const = 0;

  [[nodiscard]] virtual Tensor backward(const Tensor& d_output, const Tensor& qkv,
                                        const AttentionOutput& attended,
                                        const AttentionSpec& spec) const = 0;

  // A kernel with several back ends tries them on this shape and returns the name of the one that
  // it will use. Other kernels return an empty string.
  [[nodiscard]] virtual std::string choose_back_end(const Tensor& /*qkv*/,
                                                    const AttentionSpec& /*spec*/) const {
    return {};
  }
};

}  // namespace conclave
