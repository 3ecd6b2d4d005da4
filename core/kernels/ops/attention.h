#pragma once

#include <vector>

#include "core/kernels/tensor.h"

namespace conclave {

struct AttentionSpec {
  int64_t length;  // T; the N tokens are whole sequences
  int64_t heads;
  int64_t kv_heads;
  int64_t head_dim;
  Tensor rope;        // [at least T, h] fp32: h/2 cosines, then h/2 sines; optional
  Weight query_norm;  // [h] fp32; optional
  Weight key_norm;
  float eps;
  bool repeatable;  // the same bits in every run, even where that is slower
};

struct Attended {
  Tensor output;              // [N, H·h]
  std::vector<Tensor> saved;  // for the backward pass of the kernel that made it
};

// Per-head RMSNorm and RoPE on queries and keys, then causal grouped-query attention.
// qkv is [N, (H + 2G)·h]: queries, keys, values.
class AttentionKernel {
 public:
  virtual ~AttentionKernel() = default;

  [[nodiscard]] virtual Attended forward(const Tensor& qkv, const AttentionSpec& spec) const = 0;

  [[nodiscard]] virtual Tensor backward(const Tensor& d_output, const Tensor& qkv,
                                        const Attended& attended,
                                        const AttentionSpec& spec) const = 0;

  // A kernel with several back ends tries them on this shape, and names the one that it will use.
  [[nodiscard]] virtual std::string choose_back_end(const Tensor& /*qkv*/,
                                                    const AttentionSpec& /*spec*/) const {
    return {};
  }
};

}  // namespace conclave
