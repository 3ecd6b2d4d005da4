#include "core/model/layers/gqa_layer.h"

#include <ATen/ops/empty.h>

#include "core/kernels/reference/formulas.h"
#include "core/kernels/support/trace.h"

namespace conclave {

Tensor make_rope_table(const ModelConfig& model, at::Device device) {
  if (model.positions != Positions::rope) return {};
  const Tensor table = at::empty({model.context_length, model.head_dim}, at::kFloat);
  const int64_t half = model.head_dim / 2;
  for (int64_t i = 0; i < half; ++i) {
    const double frequency =
        std::pow(model.rope_theta, -static_cast<double>(i) / static_cast<double>(half));
    float* entry = pointer<float>(table) + i;
    for (int64_t position = 0; position < model.context_length; ++position) {
      const double angle = frequency * static_cast<double>(position);
      entry[position * model.head_dim] = static_cast<float>(std::cos(angle));
      entry[position * model.head_dim + half] = static_cast<float>(std::sin(angle));
    }
  }
  return table.to(device);
}

GqaLayer::GqaLayer(const GqaSpec& spec, const std::string& prefix, const LayerContext& context,
                   Tensor rope)
    : spec_(spec),
      kernels_(context.kernels),
      repeatable_(context.repeatable),
      rope_(std::move(rope)),
      qkv_(context.parameters.at(prefix + "qkv")),
      qkv_bias_(context.parameters.at_if(spec.qkv_bias, prefix + "qkv_bias")),
      query_norm_(context.parameters.at_if(spec.qk_norm, prefix + "query_norm")),
      key_norm_(context.parameters.at_if(spec.qk_norm, prefix + "key_norm")),
      output_(context.parameters.at(prefix + "output")) {}

AttentionSpec GqaLayer::kernel_spec(int64_t length) const {
  return {.length = length,
          .heads = spec_.heads,
          .kv_heads = spec_.kv_heads,
          .head_dim = spec_.head_dim,
          .rope = rope_,
          .query_norm = query_norm_,
          .key_norm = key_norm_,
          .eps = static_cast<float>(spec_.norm_eps),
          .repeatable = repeatable_};
}

// `saved` is what the attention kernel saves, then its input, then its output.
Tensor GqaLayer::forward(const Tensor& x, const Batch& batch, std::vector<Tensor>& saved) const {
  const TraceRange range(Phase::attention);
  const Tensor qkv = kernels_.linear->forward(x, qkv_.value, qkv_bias_.value);
  AttentionOutput attended = kernels_.attention->forward(qkv, kernel_spec(batch.length()));
  saved = std::move(attended.saved);
  saved.insert(saved.end(), {qkv, attended.output});
  return kernels_.linear->forward(attended.output, output_.value, {});
}

Tensor GqaLayer::backward(const Tensor& d_y, const Tensor& x, const Batch& batch,
                          const std::vector<Tensor>& saved) const {
  const TraceRange range(Phase::attention);
  const auto qkv = saved.end() - 2;
  const AttentionOutput attended{saved.back(), {saved.begin(), qkv}};
  Tensor d_attended;
  kernels_.linear->backward(d_y, attended.output, output_, {}, d_attended);
  const Tensor d_qkv =
      kernels_.attention->backward(d_attended, *qkv, attended, kernel_spec(batch.length()));
  Tensor d_x;
  kernels_.linear->backward(d_qkv, x, qkv_, qkv_bias_, d_x);
  return d_x;
}

Tensor GqaLayer::decode(const Tensor& x, int64_t position, std::vector<Tensor>& cache) const {
  const int64_t count = x.size(0);
  AttentionSpec spec = kernel_spec(count);
  if (spec.rope.defined()) spec.rope = spec.rope.narrow(0, position, count);
  const reference::Heads fresh =
      reference::split_heads(kernels_.linear->forward(x, qkv_.value, qkv_bias_.value), spec);
  while (cache.size() < 2) {
    cache.push_back(x.new_empty({1, spec.kv_heads, spec_.context_length, spec.head_dim}));
  }
  const auto append = [&](const Tensor& cached, const Tensor& latest) {
    cached.narrow(2, position, count).copy_(latest);
    return cached.narrow(2, 0, position + count);
  };
  const Tensor attended = reference::attend(
      {fresh.queries, append(cache[0], fresh.keys), append(cache[1], fresh.values)});
  return kernels_.linear->forward(attended, output_.value, {});
}

std::string GqaLayer::choose_back_end(int64_t tokens) const {
  return kernels_.attention->choose_back_end(qkv_.value.new_zeros({tokens, spec_.qkv_width()}),
                                             kernel_spec(spec_.context_length));
}

}  // namespace conclave
