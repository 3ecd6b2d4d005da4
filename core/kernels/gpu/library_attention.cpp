// Attention over sequences of one length, on LibTorch's scaled_dot_product_attention. It is the way
// to cuDNN, and the fallback for what flash attention cannot take.

#include "core/kernels/gpu/attention_back_ends.h"
#include "core/kernels/gpu/heads.h"
#include "core/kernels/gpu/kernels.h"
#include "core/kernels/reference/formulas.h"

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
};

// Views [N, heads, size] as [sequences, heads, T, size].
Tensor by_head(const Tensor& x, const AttentionSpec& spec) {
  return x.unflatten(0, {-1, spec.length}).transpose(1, 2);
}

AttentionInputs as_inputs(const Tensor& of_queries, const Tensor& of_keys, const Tensor& of_values,
                          const AttentionSpec& spec) {
  const auto leaf = [](const Tensor& x) { return x.defined() ? x.detach().requires_grad_() : x; };
  return {leaf(by_head(of_queries, spec)),
          leaf(by_head(of_keys, spec)),
          leaf(by_head(of_values, spec)),
          leaf(spec.sinks.value),
          spec.scale,
          spec.window,
          spec.lengths_vary};
}

class LibraryAttention final : public AttentionKernel {
 public:
  explicit LibraryAttention(SharedRunner runner) : runner_(std::move(runner)) {}

  AttentionOutput forward(const Tensor& qkv, const AttentionSpec& spec) const override {
    const Heads heads(*runner_, qkv, spec);
    const Heads::Prepared asking = heads.queries();
    const Heads::Prepared asked = heads.keys();
    const AttentionInputs inputs = as_inputs(asking.heads, asked.heads, heads.values(), spec);
    const Tensor result = back_ends_.forward(inputs, spec.repeatable);
    return {result.detach().transpose(1, 2).contiguous().view({qkv.size(0), -1}),
            {inputs.queries, inputs.keys, inputs.values, inputs.sinks, asking.inverses,
             asked.inverses, result}};
  }

  Tensor backward(const Tensor& d_output, const Tensor& qkv, const AttentionOutput& attended,
                  const AttentionSpec& spec) const override {
    const std::vector<Tensor>& saved = attended.saved;
    const std::vector<Tensor> found = back_ends_.backward(
        {saved[queries], saved[keys], saved[values], saved[sinks], spec.scale, spec.window,
         spec.lengths_vary},
        saved[mixed], by_head(d_output.unflatten(1, {spec.heads, -1}), spec), spec.repeatable);
    if (spec.sinks.is_trained())
      add_to_gradient(*runner_, found[sinks].contiguous(), spec.sinks.grad);
    return Heads(*runner_, qkv, spec)
        .backward({found[queries].transpose(1, 2), saved[query_inverses]},
                  {found[keys].transpose(1, 2), saved[key_inverses]},
                  found[values].transpose(1, 2));
  }

  std::string choose_back_end(const Tensor& qkv, const AttentionSpec& spec) const override {
    const Heads heads(*runner_, qkv, spec);
    return back_ends_.choose(
        as_inputs(heads.queries().heads, heads.keys().heads, heads.values(), spec),
        spec.repeatable);
  }

 private:
  SharedRunner runner_;
  mutable AttentionBackEnds back_ends_;
};

}  // namespace

std::shared_ptr<const AttentionKernel> make_library_attention(SharedRunner runner) {
  return std::make_shared<LibraryAttention>(std::move(runner));
}

}  // namespace conclave::gpu
