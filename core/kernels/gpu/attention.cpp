// LibTorch chooses the fused attention kernel that suits the GPU, the type and the head size.
// Autograd records that one call, so that the backward pass is the one that goes with its choice.

#include <ATen/Context.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <torch/csrc/autograd/autograd.h>

#include "core/kernels/gpu/kernels.h"

namespace conclave::gpu {
namespace {

enum Saved : std::uint8_t {
  queries,
  keys,
  values,
  query_inverses,
  key_inverses,
  mixed,
  saved_count
};

// The queries, keys and values within [N, (H + 2G)·h].
std::vector<Tensor> split(const Tensor& qkv, const AttentionSpec& spec) {
  const int64_t kv_width = spec.kv_heads * spec.head_dim;
  return qkv.split_with_sizes({spec.heads * spec.head_dim, kv_width, kv_width}, 1);
}

// [N, heads·h] as [sequences, heads, T, h], and back.
Tensor by_head(const Tensor& x, const AttentionSpec& spec) {
  return x.unflatten(1, {-1, spec.head_dim}).unflatten(0, {-1, spec.length}).transpose(1, 2);
}

Tensor by_token(const Tensor& x) { return x.transpose(1, 2).contiguous().flatten(2).flatten(0, 1); }

warp::HeadArgs arguments(const Tensor& raw, const Weight& norm, const Tensor& inverses,
                         const AttentionSpec& spec) {
  return {.length = spec.length,
          .heads = raw.size(1) / spec.head_dim,
          .head_dim = spec.head_dim,
          .qkv_width = (spec.heads + 2 * spec.kv_heads) * spec.head_dim,
          .eps = spec.eps,
          .rope = array(spec.rope),
          .gamma = array(norm.value),
          .raw = array(raw),
          .inverses = pointer<float>(inverses)};
}

Tensor attend(const Tensor& queries, Tensor keys, Tensor values) {
  const int64_t sharing = queries.size(1) / keys.size(1);
  if (sharing > 1 && queries.scalar_type() == at::kFloat) {  // fp32's fused kernel lacks groups
    keys = keys.repeat_interleave(sharing, 1);
    values = values.repeat_interleave(sharing, 1);
  }
  return at::scaled_dot_product_attention(queries, keys, values, {}, 0, /*is_causal=*/true, {},
                                          /*enable_gqa=*/keys.size(1) != queries.size(1));
}

// While it lives, LibTorch keeps to kernels that add in a fixed order, if the spec asks for that.
class Determinism {
 public:
  explicit Determinism(const AttentionSpec& spec) {
    at::globalContext().setDeterministicFillUninitializedMemory(false);
    at::globalContext().setDeterministicAlgorithms(spec.repeatable, /*warn_only=*/false);
  }
  ~Determinism() { at::globalContext().setDeterministicAlgorithms(false, false); }
  Determinism(const Determinism&) = delete;
  Determinism& operator=(const Determinism&) = delete;
};

class Attention final : public AttentionKernel {
 public:
  explicit Attention(SharedRunner runner) : runner_(std::move(runner)) {}

  Attended forward(const Tensor& qkv, const AttentionSpec& spec) const override {
    const Determinism determinism(spec);
    const std::vector<Tensor> raw = split(qkv, spec);
    std::vector<Tensor> saved(saved_count);
    saved[queries] = prepare(raw[queries], spec.query_norm, saved[query_inverses], spec);
    saved[keys] = prepare(raw[keys], spec.key_norm, saved[key_inverses], spec);
    saved[values] = raw[values];

    const at::AutoGradMode recording(true);
    for (const Saved part : {queries, keys, values}) {
      saved[part] = by_head(saved[part], spec).detach().requires_grad_();
    }
    saved[mixed] = attend(saved[queries], saved[keys], saved[values]);
    return {by_token(saved[mixed].detach()), saved};
  }

  Tensor backward(const Tensor& d_output, const Tensor& qkv, const Attended& attended,
                  const AttentionSpec& spec) const override {
    const Determinism determinism(spec);
    const std::vector<Tensor>& saved = attended.saved;
    const std::vector<Tensor> d_prepared = torch::autograd::grad(
        {saved[mixed]}, {saved[queries], saved[keys], saved[values]}, {by_head(d_output, spec)});
    Tensor d_qkv = qkv.new_empty(qkv.sizes());
    const std::vector<Tensor> raw = split(qkv, spec);
    const std::vector<Tensor> d_raw = split(d_qkv, spec);
    const auto unprepare = [&](Saved part, const Weight& norm, const Tensor& inverses) {
      const Tensor upstream = by_token(d_prepared[part]);
      runner_->run(warp::HeadsBackward{arguments(raw[part], norm, inverses, spec), array(upstream),
                                       array(d_raw[part])},
                   qkv.size(0));
      if (norm.defined()) add_gamma_gradient(*runner_, raw[part], upstream, inverses, norm);
    };
    unprepare(queries, spec.query_norm, saved[query_inverses]);
    unprepare(keys, spec.key_norm, saved[key_inverses]);
    by_head(d_raw[values], spec).copy_(d_prepared[values]);
    return d_qkv;
  }

 private:
  [[nodiscard]] Tensor prepare(const Tensor& raw, const Weight& norm, Tensor& inverses,
                               const AttentionSpec& spec) const {
    if (!norm.defined() && !spec.rope.defined()) return raw;
    if (norm.defined()) {
      inverses = allocate(raw, {raw.size(0), raw.size(1) / spec.head_dim}, at::kFloat);
    }
    Tensor prepared = raw.new_empty(raw.sizes());
    runner_->run(warp::HeadsForward{arguments(raw, norm, inverses, spec), array(prepared)},
                 raw.size(0));
    return prepared;
  }

  SharedRunner runner_;
};

}  // namespace

std::shared_ptr<const AttentionKernel> make_attention(SharedRunner runner) {
  return std::make_shared<Attention>(std::move(runner));
}

}  // namespace conclave::gpu
