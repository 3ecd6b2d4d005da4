#pragma once

#include <cmath>
#include <vector>

#include "core/kernels/ops/document_layout.h"

namespace conclave {

// The shapes, options and norm weights of one attention call.
struct AttentionSpec {
  int64_t length;  // T; the N tokens are whole sequences
  int64_t heads;
  int64_t kv_heads;
  int64_t head_dim;
  Tensor rope;  // [at least T, d] fp32: d/2 cosines, then d/2 sines, for a head's first d; optional
  Weight query_norm;  // [h] fp32; optional
  Weight key_norm;
  float eps;
  bool repeatable;  // asks for bit-identical results in every run, even if that is slower
  int64_t value_dim = head_dim;
  double scale = 1 / std::sqrt(static_cast<double>(head_dim));  // multiplies the scores
  int64_t window = 0;  // query i sees the keys after i - window; 0 for all
  Weight sinks;        // [H] fp32: a logit that joins each head's softmax, with no value; optional
  // If set, it takes the place of sequences, and `length` is the longest document's.
  const DocumentLayout* documents = nullptr;
  bool lengths_vary = false;  // from call to call, so a back end that plans for each would be slow

  // The widths of a token's queries, keys and values.
  [[nodiscard]] std::vector<int64_t> widths() const {
    return {heads * head_dim, kv_heads * head_dim, kv_heads * value_dim};
  }
  [[nodiscard]] int64_t qkv_width() const {
    return (heads + kv_heads) * head_dim + kv_heads * value_dim;
  }
};

// The result of attention's forward pass.
struct AttentionOutput {
  Tensor output;              // [N, H·value_dim]
  std::vector<Tensor> saved;  // only the backward pass of the same kernel can read these
};

// The keys and values that some new tokens can see, which end with their own. Each is a view
// [1, G, positions, size] in the compute type, whose last two dimensions are contiguous.
struct KeyValueCache {
  Tensor keys;
  Tensor values;
};

// Per-head RMSNorm and RoPE on queries and keys, then causal grouped-query attention. `qkv` is
// [N, qkv_width()]: each row holds the queries, then the keys, then the values.
class AttentionKernel {
 public:
  virtual ~AttentionKernel() = default;

  [[nodiscard]] virtual AttentionOutput forward(const Tensor& qkv,
                                                const AttentionSpec& spec) const = 0;

  [[nodiscard]] virtual Tensor backward(const Tensor& d_output, const Tensor& qkv,
                                        const AttentionOutput& attended,
                                        const AttentionSpec& spec) const = 0;

  // For generation, with the `spec.length` new tokens of one sequence: `append` writes their keys
  // and values, and `attend` then gives their output. By default both use plain ATen.
  virtual void append(const Tensor& qkv, const AttentionSpec& spec,
                      const KeyValueCache& cache) const;
  [[nodiscard]] virtual Tensor attend(const Tensor& qkv, const AttentionSpec& spec,
                                      const KeyValueCache& cache) const;

  // A kernel with several back ends tries them on this shape and returns the name of the one that
  // it will use. Other kernels return an empty string.
  [[nodiscard]] virtual std::string choose_back_end(const Tensor& /*qkv*/,
                                                    const AttentionSpec& /*spec*/) const {
    return {};
  }
};

}  // namespace conclave
