#pragma once

#include "core/kernels/gpu/runner.h"
#include "core/kernels/ops/attention.h"

namespace conclave::gpu {

// The heads of one `qkv`, on their way into attention and back: QK norm and RoPE.
class Heads {
 public:
  // `positions`, [N] int32, takes the place of the spec's sequences or documents.
  Heads(const Runner& runner, const Tensor& qkv, const AttentionSpec& spec,
        const Tensor& positions = {})
      : runner_(runner),
        qkv_(qkv),
        spec_(spec),
        positions_(pointer<int32_t>(
            positions.defined() || !spec.documents ? positions : spec.documents->positions)),
        raw_(qkv.split_with_sizes(spec.widths(), 1)) {}

  // With nothing to apply, `heads` is a view of qkv.
  struct Prepared {
    Tensor heads;     // [N, heads, h]
    Tensor inverses;  // [N, heads] fp32: each head's 1 / RMS, if there is a norm
  };

  [[nodiscard]] Prepared queries() const { return prepare(raw_[0], spec_.query_norm); }
  [[nodiscard]] Prepared keys() const { return prepare(raw_[1], spec_.key_norm); }
  [[nodiscard]] Tensor values() const { return raw_[2].unflatten(1, {spec_.kv_heads, -1}); }

  // Returns the gradient of qkv, and adds to the norms'. The arguments are the prepared heads'
  // gradients, which may be overwritten, and whose tokens may take several dimensions.
  [[nodiscard]] Tensor backward(const Prepared& d_queries, const Prepared& d_keys,
                                const Tensor& d_values) const;

 private:
  [[nodiscard]] Prepared prepare(const Tensor& raw, const Weight& norm) const;
  [[nodiscard]] warp::HeadArgs arguments(const Tensor& raw, const Weight& norm,
                                         const Tensor& inverses) const;

  const Runner& runner_;
  const Tensor& qkv_;
  const AttentionSpec& spec_;
  const int32_t* positions_;
  std::vector<Tensor> raw_;
};

}  // namespace conclave::gpu
