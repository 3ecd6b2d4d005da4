// The recurrent layers a token at a time, with no chunks.

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/softplus.h>
#include <ATen/ops/stack.h>

#include "core/kernels/reference/formulas.h"

namespace conclave::reference {
namespace {

Tensor convolve(const Tensor& projected, const RecurrentCall& call, Tensor& history) {
  const RecurrentShape& shape = call.shape;
  const int64_t length = projected.size(0);
  const Tensor inputs =
      at::cat({history, projected.narrow(1, shape.channels_column(), shape.channels())});
  history = inputs.narrow(0, length, shape.taps - 1);
  Tensor sum = (inputs.to(at::kFloat).unfold(0, shape.taps, 1) * call.conv.value).sum(2);
  if (call.conv_bias.defined()) sum = sum + call.conv_bias.value;
  return at::silu(sum);
}

Tensor of_unit_length(const Tensor& x) {
  return x * (x.square().sum(-1, true) + unit_length_eps).rsqrt();
}

// Returns o, [T, H, value_dim].
Tensor scan(const Tensor& channels, const Tensor& projected, const RecurrentCall& call,
            Tensor& memory) {
  const RecurrentShape& shape = call.shape;
  const auto for_each_head = [&](int64_t first) {
    return channels.narrow(1, first, shape.key_width())
        .unflatten(1, {shape.key_heads, 1, shape.key_dim})
        .expand({-1, -1, shape.heads / shape.key_heads, -1})
        .flatten(1, 2);
  };
  const auto scalars = [&](int64_t column) {
    return projected.narrow(1, column, shape.heads).to(at::kFloat);
  };
  Tensor q = for_each_head(shape.query_channel());
  Tensor k = for_each_head(shape.key_channel());
  const Tensor v = channels.narrow(1, shape.value_channel(), shape.value_width())
                       .unflatten(1, {shape.heads, shape.value_dim});
  const Tensor step = at::softplus(scalars(shape.decay_column()) + call.decay_bias.value);
  const Tensor fade = (-step * call.log_rate.value.exp()).exp();
  const Tensor strength = shape.is_delta() ? scalars(shape.strength_column()).sigmoid() : step;
  if (shape.is_delta()) {
    q = of_unit_length(q) / std::sqrt(static_cast<double>(shape.key_dim));
    k = of_unit_length(k);
  }

  const auto recall = [&](const Tensor& key) { return (memory * key.unsqueeze(2)).sum(1); };
  std::vector<Tensor> outputs;
  for (int64_t t = 0; t < channels.size(0); ++t) {
    memory = memory * fade[t].view({-1, 1, 1});
    const Tensor u = strength[t].unsqueeze(1) * (shape.is_delta() ? v[t] - recall(k[t]) : v[t]);
    memory = memory + k[t].unsqueeze(2) * u.unsqueeze(1);
    outputs.push_back(recall(q[t]));
  }
  const Tensor o = at::stack(outputs);
  return call.skip.defined() ? o + call.skip.value.unsqueeze(1) * v : o;
}

Tensor gated_norm(const Tensor& o, const Tensor& projected, const RecurrentCall& call) {
  const RecurrentShape& shape = call.shape;
  const auto grouped = [&](const Tensor& x) { return x.unflatten(-1, {-1, shape.norm_group()}); };
  const Tensor gate = grouped(
      at::silu(projected.narrow(1, shape.gate_column(), shape.value_width()).to(at::kFloat)));
  const Tensor x = grouped(o.flatten(1));
  const Tensor gamma = grouped(call.norm.value);
  return (shape.is_delta() ? rms_norm(x, gamma, call.eps) * gate
                           : rms_norm(x * gate, gamma, call.eps))
      .flatten(1);
}

}  // namespace

Tensor recur(const Tensor& projected, const RecurrentCall& call, RecurrentState& state) {
  const Tensor channels = convolve(projected, call, state.history);
  const Tensor o = scan(channels, projected, call, state.memory);
  return gated_norm(o, projected, call).to(projected.dtype());
}

Tensor recur(const Tensor& projected, const RecurrentCall& call) {
  std::vector<Tensor> outputs;
  for (const Tensor& document : call.documents ? projected.split_with_sizes(call.documents->lengths)
                                               : projected.split(call.length)) {
    RecurrentState state = blank_state(call.shape, projected.options());
    outputs.push_back(recur(document, call, state));
  }
  return at::cat(outputs);
}

}  // namespace conclave::reference
