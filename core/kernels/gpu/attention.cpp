// GPU attention: warp kernels for QK norm and RoPE, around LibTorch's fused attention.

#include "core/kernels/gpu/attention_back_ends.h"
#include "core/kernels/gpu/kernels.h"

namespace conclave::gpu {
namespace {

enum SavedByAttention : std::uint8_t {
  queries,
  keys,
  values,
  sinks,
  query_inverses,
  key_inverses,
  mixed,
  saved_count
};

// Splits qkv into views of the queries, keys and values.
std::vector<Tensor> split(const Tensor& qkv, const AttentionSpec& spec) {
  return qkv.split_with_sizes(spec.widths(), 1);
}

// by_head views [N, heads·size] as [sequences, heads, T, size], and by_token converts it back.
Tensor by_head(const Tensor& x, int64_t size, const AttentionSpec& spec) {
  return x.unflatten(1, {-1, size}).unflatten(0, {-1, spec.length}).transpose(1, 2);
}

Tensor by_token(const Tensor& x) { return x.transpose(1, 2).contiguous().flatten(2).flatten(0, 1); }

warp::HeadArgs arguments(const Tensor& raw, const Weight& norm, const Tensor& rstd,
                         const AttentionSpec& spec) {
  return {.length = spec.length,
          .heads = raw.size(1) / spec.head_dim,
          .head_dim = spec.head_dim,
          .rope_dim = spec.rope.defined() ? spec.rope.size(1) : 0,
          .qkv_width = spec.qkv_width(),
          .eps = spec.eps,
          .rope = array(spec.rope),
          .gamma = array(norm.value),
          .raw = array(raw),
          .rstd = pointer<float>(rstd)};
}

// Views the queries, keys and values, each [N, heads·h], by head and as autograd leaves.
AttentionInputs as_inputs(const std::vector<Tensor>& parts, const AttentionSpec& spec) {
  const auto leaf = [](const Tensor& x) { return x.defined() ? x.detach().requires_grad_() : x; };
  return {leaf(by_head(parts[queries], spec.head_dim, spec)),
          leaf(by_head(parts[keys], spec.head_dim, spec)),
          leaf(by_head(parts[values], spec.value_dim, spec)),
          leaf(spec.sinks.value),
          spec.scale,
          spec.window,
          spec.lengths_vary};
}

class Attention final : public AttentionKernel {
 public:
  explicit Attention(SharedRunner runner) : runner_(std::move(runner)) {}

  AttentionOutput forward(const Tensor& qkv, const AttentionSpec& spec) const override {
    const std::vector<Tensor> raw = split(qkv, spec);
    std::vector<Tensor> saved(saved_count);
    saved[queries] = prepare(raw[queries], spec.query_norm, saved[query_inverses], spec);
    saved[keys] = prepare(raw[keys], spec.key_norm, saved[key_inverses], spec);
    saved[values] = raw[values];

    const AttentionInputs inputs = as_inputs(saved, spec);
    saved[queries] = inputs.queries;
    saved[keys] = inputs.keys;
    saved[values] = inputs.values;
    saved[sinks] = inputs.sinks;
    saved[mixed] = back_ends_.forward(inputs, spec.repeatable);
    return {by_token(saved[mixed].detach()), saved};
  }

  Tensor backward(const Tensor& d_output, const Tensor& qkv, const AttentionOutput& attended,
                  const AttentionSpec& spec) const override {
    const std::vector<Tensor>& saved = attended.saved;
    const std::vector<Tensor> d_prepared =
        back_ends_.backward({saved[queries], saved[keys], saved[values], saved[sinks], spec.scale,
                             spec.window, spec.lengths_vary},
                            saved[mixed], by_head(d_output, spec.value_dim, spec), spec.repeatable);
    Tensor d_qkv = qkv.new_empty(qkv.sizes());
    const std::vector<Tensor> raw = split(qkv, spec);
    const std::vector<Tensor> d_raw = split(d_qkv, spec);
    const auto unprepare = [&](SavedByAttention part, const Weight& norm, const Tensor& rstd) {
      const Tensor upstream = by_token(d_prepared[part]);
      runner_->run(warp::HeadsBackward{arguments(raw[part], norm, rstd, spec), array(upstream),
                                       array(d_raw[part])},
                   qkv.size(0));
      if (norm.defined()) add_gamma_gradient(*runner_, raw[part], upstream, rstd, norm);
    };
    unprepare(queries, spec.query_norm, saved[query_inverses]);
    unprepare(keys, spec.key_norm, saved[key_inverses]);
    by_head(d_raw[values], spec.value_dim, spec).copy_(d_prepared[values]);
    if (spec.sinks.is_trained())
      add_to_gradient(*runner_, d_prepared[sinks].contiguous(), spec.sinks.grad);
    return d_qkv;
  }

  std::string choose_back_end(const Tensor& qkv, const AttentionSpec& spec) const override {
    return back_ends_.choose(as_inputs(split(qkv, spec), spec), spec.repeatable);
  }

 private:
  [[nodiscard]] Tensor prepare(const Tensor& raw, const Weight& norm, Tensor& rstd,
                               const AttentionSpec& spec) const {
    if (!norm.defined() && !spec.rope.defined()) return raw;
    if (norm.defined()) {
      rstd = allocate(raw, {raw.size(0), raw.size(1) / spec.head_dim}, at::kFloat);
    }
    Tensor prepared = raw.new_empty(raw.sizes());
    runner_->run(warp::HeadsForward{arguments(raw, norm, rstd, spec), array(prepared)},
                 raw.size(0));
    return prepared;
  }

  SharedRunner runner_;
  mutable AttentionBackEnds back_ends_;
};

}  // namespace

std::shared_ptr<const AttentionKernel> make_attention(SharedRunner runner) {
  return std::make_shared<Attention>(std::move(runner));
}

}  // namespace conclave::gpu
