#pragma once

#include <cmath>
#include <span>
#include <vector>

#include "core/kernels/ops/document_layout.h"
#include "core/kernels/ops/page_size.h"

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

class Device;

// The next tokens of one sequence. Page i has the positions from i · page_tokens on, as
// [G, page_tokens, width] in the compute type. One that no window reaches may be undefined.
struct CachedRun {
  int64_t position;
  int64_t count;
  std::span<const Tensor> pages;
};

// The caches of some sequences, whose new tokens lie end to end.
struct KeyValueCache {
  const Device& device;
  std::vector<CachedRun> runs;
  Tensor positions;  // [N] int32
  // A page's row starts with the key. The value starts here: after the key, or within it.
  int64_t value_column;
};

// The first position that a query sees.
inline int64_t first_seen(int64_t position, int64_t window) {
  return window > 0 ? std::max<int64_t>(0, position - window + 1) : 0;
}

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

  // For generation: `append` writes the new tokens' keys and values, wherever their page is
  // defined, and `attend` then gives their output. They ignore `spec.length`, and by default use
  // plain ATen.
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
