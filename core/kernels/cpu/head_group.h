#pragma once

// What one task of CPU attention works on: a key-value head and the query heads that share it.

#include "core/kernels/cpu/kernels.h"

namespace conclave::cpu {

// Locates a task's heads within tensors of shape [N, heads·h]. `starts` has the first token of each
// sequence or document, and then the number of tokens.
class HeadGroup {
 public:
  HeadGroup(const AttentionSpec& spec, const std::vector<int64_t>& starts, int64_t task)
      : spec_(spec),
        sequence_(task / spec.kv_heads),
        kv_head_(task % spec.kv_heads),
        start_(starts[sequence_]) {
    spec_.length = starts[sequence_ + 1] - start_;
  }

  // With this sequence's own length.
  [[nodiscard]] const AttentionSpec& spec() const { return spec_; }

  [[nodiscard]] Range query_heads() const {
    const int64_t count = spec_.heads / spec_.kv_heads;
    return {kv_head_ * count, (kv_head_ + 1) * count};
  }

  [[nodiscard]] Matrix queries(const Tensor& qkv, int64_t head) const {
    return from_column(qkv, head * spec_.head_dim);
  }

  [[nodiscard]] Matrix keys(const Tensor& qkv) const {
    return queries(qkv, spec_.heads + kv_head_);
  }

  [[nodiscard]] Matrix values(const Tensor& qkv) const {
    return from_column(
        qkv, (spec_.heads + spec_.kv_heads) * spec_.head_dim + kv_head_ * spec_.value_dim);
  }

  [[nodiscard]] Matrix output(const Tensor& all, int64_t head) const {
    return from_column(all, head * spec_.value_dim);
  }

  // `all` is [sequences, H].
  [[nodiscard]] float& d_sink(const Tensor& all, int64_t head) const {
    return pointer<float>(all)[sequence_ * spec_.heads + head];
  }

  // log_sums has [H, length] for each sequence.
  [[nodiscard]] float* log_sums(const Tensor& log_sums, int64_t index) const {
    return pointer<float>(log_sums) + start_ * spec_.heads + index * spec_.length;
  }

 private:
  [[nodiscard]] Matrix from_column(const Tensor& tensor, int64_t column) const {
    return matrix(tensor).from(start_, column);
  }

  AttentionSpec spec_;
  int64_t sequence_;
  int64_t kv_head_;
  int64_t start_;
};

inline HeadArgs head_args(const AttentionSpec& spec, const Weight& norm, float scale) {
  return {spec.length,
          spec.head_dim,
          pointer<float>(norm.value),
          pointer<float>(spec.rope),
          spec.eps,
          scale,
          spec.rope.defined() ? spec.rope.size(1) : 0};
}

// The scores' factor is folded into the queries.
inline HeadArgs query_args(const AttentionSpec& spec) {
  return head_args(spec, spec.query_norm, static_cast<float>(spec.scale));
}

inline float sink_of(const AttentionSpec& spec, int64_t head) {
  return spec.sinks.defined() ? pointer<float>(spec.sinks.value)[head] : -INFINITY;
}

}  // namespace conclave::cpu
