// A reference backward pass evaluates its formula again and lets autograd differentiate it.

#include <ATen/TensorOperators.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>

#include "core/kernels/reference/formulas.h"

namespace conclave {
namespace reference {
namespace {

// Makes autograd leaves, and after `backward` adds the weights' gradients to their buffers.
class Differentiation {
 public:
  static Tensor leaf(const Tensor& input) { return input.detach().requires_grad_(); }

  Weight leaf(const Weight& weight) {
    if (!weight.is_trained()) return weight;
    return weights_.emplace_back(Weight{leaf(weight.value), weight.grad});
  }

  Adapter leaf(const Adapter& adapter) { return {leaf(adapter.a), leaf(adapter.b), adapter.scale}; }

  void backward(const Tensor& output, const Tensor& d_output) const {
    output.backward(d_output);
    for (const Weight& weight : weights_) weight.grad.add_(weight.value.grad());
  }

 private:
  at::AutoGradMode enabled_{true};
  std::vector<Weight> weights_;
};

class Linear final : public LinearKernel {
  Tensor forward(const Tensor& x, const Weight& weight, const Weight& bias) const override {
    return project(x, decoded(weight, x.scalar_type()).value, bias.value);
  }

  void backward(const Tensor& d_y, const Tensor& x, const Weight& weight, const Weight& bias,
                Tensor& d_x) const override {
    Differentiation graph;
    const Tensor input = Differentiation::leaf(x);
    const Weight matrix = graph.leaf(decoded(weight, x.scalar_type()));
    graph.backward(project(input, matrix.value, graph.leaf(bias).value), d_y);
    d_x = d_x.defined() ? d_x.add_(input.grad()) : input.grad();
  }

  void add_product(const Tensor& left, const Tensor& right, const Tensor& out) const override {
    out.add_(left.to(at::kFloat).mm(right.to(at::kFloat)));
  }
};

class Norm final : public NormKernel {
  NormOutput forward(const ResidualStream& stream, const Tensor& gamma, float eps) const override {
    Tensor sum = drop(stream.branch.to(at::kFloat), stream.dropout);
    if (stream.residual.defined()) sum = sum + stream.residual;
    return {sum, rms_norm(sum, gamma, eps).to(stream.branch.dtype()), stream.dropout};
  }

  Tensor backward(const Tensor& d_output, const NormOutput& normed, const Weight& gamma, float eps,
                  const Tensor& d_residual) const override {
    Differentiation graph;
    const Tensor sum = Differentiation::leaf(normed.residual);
    graph.backward(rms_norm(sum, graph.leaf(gamma).value, eps), d_output.to(at::kFloat));
    d_residual.add_(sum.grad());
    return drop(d_residual, normed.dropout).to(d_output.dtype(), false, true);
  }
};

class Attention final : public AttentionKernel {
  AttentionOutput forward(const Tensor& qkv, const AttentionSpec& spec) const override {
    return {.output = self_attention(qkv, spec)};
  }

  Tensor backward(const Tensor& d_output, const Tensor& qkv, const AttentionOutput& /*attended*/,
                  const AttentionSpec& spec) const override {
    Differentiation graph;
    const Tensor input = Differentiation::leaf(qkv);
    AttentionSpec traced = spec;
    traced.query_norm = graph.leaf(spec.query_norm);
    traced.key_norm = graph.leaf(spec.key_norm);
    traced.sinks = graph.leaf(spec.sinks);
    graph.backward(self_attention(input, traced), d_output);
    return input.grad();
  }
};

class Gate final : public GateKernel {
  Tensor forward(const Tensor& x, const Tensor& logits) const override {
    return (x * logits.to(at::kFloat).sigmoid()).to(x.dtype());
  }

  Tensor backward(const Tensor& d_y, const Tensor& x, const Tensor& logits) const override {
    const Differentiation graph;
    const Tensor input = Differentiation::leaf(x);
    const Tensor gates = Differentiation::leaf(logits);
    graph.backward(forward(input, gates), d_y);
    d_y.copy_(input.grad());
    return gates.grad();
  }
};

class Recurrent final : public RecurrentKernel {
  RecurrentOutput forward(const Tensor& projected, const RecurrentCall& call) const override {
    return {.output = recur(projected, call)};
  }

  Tensor backward(const Tensor& d_output, const Tensor& projected,
                  const RecurrentOutput& /*result*/, const RecurrentCall& call) const override {
    Differentiation graph;
    const Tensor input = Differentiation::leaf(projected);
    RecurrentCall traced = call;
    for (Weight* weight : {&traced.conv, &traced.conv_bias, &traced.log_rate, &traced.decay_bias,
                           &traced.skip, &traced.norm}) {
      *weight = graph.leaf(*weight);
    }
    graph.backward(recur(input, traced), d_output);
    return input.grad();
  }

  Tensor extend(const Tensor& projected, const RecurrentCall& call,
                const RecurrentState& state) const override {
    RecurrentState next = state;
    Tensor output = recur(projected, call, next);
    state.history.copy_(next.history);
    state.memory.copy_(next.memory);
    return output;
  }
};

class Router final : public RouterKernel {
  Routing forward(const Tensor& logits, const RouterSpec& spec) const override {
    return route(logits, spec);
  }

  Tensor backward(const Tensor& d_gates, const Tensor& logits, const Routing& /*routing*/,
                  const RouterSpec& spec) const override {
    const Differentiation graph;
    const Tensor input = Differentiation::leaf(logits);
    const Routing routing = route(input, spec);
    graph.backward((routing.gates * d_gates).sum() + routing.losses[0] * spec.d_balance_loss +
                       routing.losses[1] * spec.d_z_loss,
                   {});
    return input.grad();
  }
};

class Experts final : public ExpertsKernel {
  ExpertOutput forward(const ExpertBatch& batch, const ExpertWeights& weights) const override {
    return {.rows = apply_experts(batch, weights)};
  }

  ExpertGradients backward(const Tensor& d_output, const ExpertBatch& batch,
                           const std::vector<Tensor>& /*saved*/, const ExpertWeights& weights,
                           DeferredProducts* /*later*/) const override {
    Differentiation graph;
    ExpertBatch traced = batch;
    traced.rows = Differentiation::leaf(batch.rows);
    traced.gates = Differentiation::leaf(batch.gates);
    graph.backward(
        apply_experts(traced, {graph.leaf(weights.up), graph.leaf(weights.down), weights.activation,
                               graph.leaf(weights.up_bias), graph.leaf(weights.down_bias),
                               graph.leaf(weights.up_adapter), graph.leaf(weights.down_adapter)}),
        d_output);
    return {traced.rows.grad(), traced.gates.grad()};
  }

  HostWait host_wait(const ExpertWeights& /*weights*/, int64_t /*assignments*/) const override {
    return HostWait::for_settings;
  }
};

class Rows final : public RowsKernel {
  Tensor gather_sum(const Tensor& rows, const Tensor& slots) const override {
    return rows.index_select(0, slots.clamp_min(0).flatten())
        .view({slots.size(0), slots.size(1), rows.size(1)})
        .masked_fill((slots < 0).unsqueeze(2), 0)
        .sum(1, false, at::kFloat)
        .to(rows.dtype());
  }

  Tensor gather_decoded(const Weight& matrix, const Tensor& indices,
                        at::ScalarType type) const override {
    return decoded({.value = matrix.value.index_select(0, indices), .format = matrix.format}, type)
        .value;
  }

  void scatter_add(const Tensor& rows, const Tensor& indices, const Tensor& target) const override {
    target.index_add_(0, indices, rows.to(at::kFloat));
  }

  SendPlan plan_send(const Tensor& experts, const Tensor& gates, const ExpertTable& table,
                     const Tensor& counts) const override {
    // [P, N, k]: whether each choice is of an expert at each destination.
    const Tensor is_there = look_up(table.destinations, experts) ==
                            at::arange(counts.size(0), experts.options()).view({-1, 1, 1});
    const Tensor goes = is_there.any(2);
    counts.copy_(at::stack({goes.sum(1), is_there.sum({1, 2})}, 1));
    if (!gates.defined()) return {};
    const Tensor rows = goes.flatten().nonzero().flatten();
    const Tensor tokens = rows.remainder(std::max<int64_t>(1, experts.size(0)));
    const Tensor numbers = look_up(table.numbers, experts).where(is_there, -1);
    return {
        .slots = (goes.flatten().cumsum(0).view_as(goes) * goes - 1).t().to(at::kInt).contiguous(),
        .tokens = tokens.to(at::kInt).unsqueeze(1),
        .experts = numbers.flatten(0, 1).index_select(0, rows),
        .gates = gates.index_select(0, tokens)};
  }

  Tensor sort_choices(const Tensor& experts, const Tensor& order) const override {
    const Tensor keys = look_up(order, experts).masked_fill(experts < 0, order.numel()).flatten();
    const Tensor slots = keys.argsort(/*stable=*/true, 0).argsort().to(at::kInt);
    return slots.view_as(experts).masked_fill(experts < 0, -1);
  }

  // table[expert], or -1 where the expert is -1.
  static Tensor look_up(const Tensor& table, const Tensor& experts) {
    return table.index_select(0, experts.clamp_min(0).flatten())
        .view_as(experts)
        .masked_fill(experts < 0, -1);
  }
};

class Head final : public HeadKernel {
  HeadResult run(const Tensor& x, const Weight& weight, const Tensor& targets, const Tensor& scale,
                 float cap) const override {
    const Weight matrix = decoded(weight, x.scalar_type());
    if (!scale.defined()) return {.losses = cross_entropy(x, matrix.value, targets, cap)};
    Differentiation graph;
    const Tensor input = Differentiation::leaf(x);
    const Tensor losses = cross_entropy(input, graph.leaf(matrix).value, targets, cap);
    graph.backward((losses * scale).sum(), {});
    return {losses.detach(), input.grad()};
  }
};

// Each element's rounding_noise, as int32.
Tensor noise_for(const auto& shard, const Tensor& step) {
  const auto step_key = same_bits<uint32_t>(step.view(at::kInt)[3].item<int32_t>());
  const Tensor noise =
      shard.grad.new_empty(shard.grad.sizes(), at::device(at::kCPU).dtype(at::kInt));
  auto* bits = pointer<int32_t>(noise);
  for (int64_t i = 0; i < noise.numel(); ++i) {
    bits[i] = same_bits<int32_t>(rounding_noise(shard.site.key + step_key,
                                                shard.site.first_index + static_cast<uint32_t>(i)));
  }
  return noise.to(shard.grad.device());
}

class AdamW final : public AdamWKernel {
  Tensor squared_norm(const Tensor& grad) const override { return grad.square().sum(at::kDouble); }

  void update(const AdamWShard& shard, const AdamWSpec& spec, const Tensor& step,
              const Tensor& norm) const override {
    if (is_usable(norm.item<float>())) {
      const Tensor lr = step[0];
      const Tensor grad = shard.grad * clip_factor(norm.item<float>(), spec.clip_norm);
      const Tensor mean =
          shard.first_moment.to(at::kFloat).mul(spec.beta1).add_(grad, spec.one_minus_beta1);
      const Tensor square = shard.second_moment.abs()
                                .to(at::kFloat)
                                .mul_(spec.beta2)
                                .add_(grad.square(), spec.one_minus_beta2);
      const Tensor master = master_of(shard)
                                .mul(1 - lr * spec.weight_decay)
                                .sub_(lr * step[1] * mean / (square.sqrt() * step[2] + spec.eps));
      if (shard.first_moment.scalar_type() == at::kBFloat16) {
        const Tensor noise = noise_for(shard, step);
        mean.view(at::kInt).add_(noise.bitwise_and(0xffff)).bitwise_and_(~0xffff);
        square.view(at::kInt)
            .add_(noise.bitwise_right_shift(16).bitwise_and_(0xffff))
            .bitwise_and_(~0xffff);
      }
      shard.first_moment.copy_(mean);
      shard.second_moment.copy_(square);
      set_master(shard, master);
    }
    shard.grad.zero_();
  }
};

class Muon final : public MuonKernel {
  void advance(const MuonShard& shard, float clip_norm, const Tensor& step,
               const Tensor& norm) const override {
    shard.direction.zero_();
    if (is_usable(norm.item<float>())) {
      const Tensor grad = shard.grad.to(at::kFloat) * clip_factor(norm.item<float>(), clip_norm);
      const Tensor mean = shard.momentum.to(at::kFloat).lerp(grad, muon_new_share);
      shard.direction.copy_(mean.lerp(grad, muon_new_share));
      if (shard.momentum.scalar_type() == at::kBFloat16)
        mean.view(at::kInt).add_(noise_for(shard, step).bitwise_and(0xffff)).bitwise_and_(~0xffff);
      shard.momentum.copy_(mean);
    }
    shard.grad.zero_();
  }

  void orthogonalise(const std::vector<Tensor>& stacks) const override {
    for (const Tensor& stack : stacks) stack.copy_(newton_schulz(stack));
  }

  void apply(const MuonShard& shard, float weight_decay, const Tensor& step,
             const Tensor& norm) const override {
    if (!is_usable(norm.item<float>())) return;
    const Tensor lr = step[0];
    set_master(shard,
               master_of(shard) * (1 - lr * weight_decay) - shard.direction.to(at::kFloat) * lr);
  }
};

}  // namespace
}  // namespace reference

Kernels reference_kernels() {
  return {.name = "reference",
          .linear = std::make_shared<reference::Linear>(),
          .norm = std::make_shared<reference::Norm>(),
          .attention = std::make_shared<reference::Attention>(),
          .gate = std::make_shared<reference::Gate>(),
          .recurrent = std::make_shared<reference::Recurrent>(),
          .router = std::make_shared<reference::Router>(),
          .experts = std::make_shared<reference::Experts>(),
          .rows = std::make_shared<reference::Rows>(),
          .head = std::make_shared<reference::Head>(),
          .logits = std::make_shared<LogitsKernel>(),
          .adamw = std::make_shared<reference::AdamW>(),
          .muon = std::make_shared<reference::Muon>()};
}

}  // namespace conclave
