#include "core/model/layers/gqa_layer.h"

#include <ATen/ops/empty.h>

#include "core/kernels/reference/formulas.h"
#include "core/kernels/support/gradients.h"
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

GqaLayer::GqaLayer(const ModelConfig& model, const Parameters& parameters,
                   const std::string& prefix, const Tensor& rope, const Kernels& kernels)
    : kernels_(kernels),
      qkv_(parameters[prefix + "qkv"]),
      qkv_bias_(parameters[prefix + "qkv_bias"]),
      output_(parameters[prefix + "output"]),
      spec_{.length = model.context_length,
            .heads = model.num_heads,
            .kv_heads = model.num_kv_heads,
            .head_dim = model.head_dim,
            .rope = rope,
            .query_norm = parameters[prefix + "query_norm"],
            .key_norm = parameters[prefix + "key_norm"],
            .eps = static_cast<float>(model.norm_eps),
            .repeatable = is_exact(qkv_.grad)} {}

AttentionSpec GqaLayer::spec_for(int64_t length) const {
  AttentionSpec spec = spec_;
  spec.length = length;
  return spec;
}

Tensor GqaLayer::forward(const Tensor& x, int64_t length, Saved& tape) const {
  const TraceRange range(Phase::attention);
  tape.qkv = kernels_.linear->forward(x, qkv_.value, qkv_bias_.value);
  tape.attended = kernels_.attention->forward(tape.qkv, spec_for(length));
  return kernels_.linear->forward(tape.attended.output, output_.value, {});
}

Tensor GqaLayer::backward(const Tensor& d_y, const Tensor& x, int64_t length,
                          const Saved& tape) const {
  const TraceRange range(Phase::attention);
  Tensor d_attended;
  kernels_.linear->backward(d_y, tape.attended.output, output_, {}, d_attended);
  const Tensor d_qkv =
      kernels_.attention->backward(d_attended, tape.qkv, tape.attended, spec_for(length));
  Tensor d_x;
  kernels_.linear->backward(d_qkv, x, qkv_, qkv_bias_, d_x);
  return d_x;
}

Tensor GqaLayer::decode(const Tensor& x, int64_t position, KeyValueCache& cache) const {
  const int64_t count = x.size(0);
  AttentionSpec spec = spec_for(count);
  if (spec.rope.defined()) spec.rope = spec.rope.narrow(0, position, count);
  const reference::Heads fresh =
      reference::split_heads(kernels_.linear->forward(x, qkv_.value, qkv_bias_.value), spec);
  const auto remember = [&](Tensor& store, const Tensor& latest) {
    if (!store.defined()) store = x.new_empty({1, spec.kv_heads, spec_.length, spec.head_dim});
    store.narrow(2, position, count).copy_(latest);
    return store.narrow(2, 0, position + count);
  };
  const Tensor attended = reference::attend(
      {fresh.queries, remember(cache.keys, fresh.keys), remember(cache.values, fresh.values)});
  return kernels_.linear->forward(attended, output_.value, {});
}

}  // namespace conclave
