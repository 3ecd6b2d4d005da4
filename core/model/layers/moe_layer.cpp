#include "core/model/layers/moe_layer.h"

#include "core/kernels/support/trace.h"

namespace conclave {
namespace {

Tensor await(PendingTensor& arrival, Phase phase) {
  const TraceRange range(phase);
  return std::exchange(arrival, {})();
}

Weight as_one_expert(const Weight& weight) {
  const auto lift = [](const Tensor& matrix) {
    return matrix.defined() ? matrix.unsqueeze(0) : matrix;
  };
  return {lift(weight.value), lift(weight.grad)};
}

ExpertBatch all_to_one_expert(const Tensor& x) {
  return {x, allocate(x, {x.size(0), 1}, at::kInt).zero_(),
          allocate(x, {x.size(0), 1}, at::kFloat).fill_(1), x.size(0)};
}

}  // namespace

ExpertWeights expert_weights(const MoeConfig& moe, const Parameters& parameters, int64_t layer) {
  const std::string prefix = layer_prefix(layer) + "moe.experts.";
  return {parameters[prefix + "up"], parameters[prefix + "down"], moe.activation};
}

MoeLayer::MoeLayer(const MoeConfig& moe, const Parameters& parameters, int64_t layer,
                   const Kernels& kernels, SharedDispatcher dispatcher)
    : config_(moe),
      layer_(layer),
      kernels_(kernels),
      dispatcher_(std::move(dispatcher)),
      router_(parameters[layer_prefix(layer) + "moe.router"]),
      state_(parameters, layer),
      experts_(expert_weights(moe, parameters, layer)),
      shared_{as_one_expert(parameters[layer_prefix(layer) + "moe.shared.up"]),
              as_one_expert(parameters[layer_prefix(layer) + "moe.shared.down"]), moe.activation} {}

bool MoeLayer::uses_shared(const Saved& tape) const {
  return shared_.up.defined() && tape.input.size(0) > 0;
}

RouterSpec MoeLayer::router_spec(const Pass& pass) const {
  return {.experts = config_.num_experts,
          .top_k = config_.top_k,
          .normalize = config_.normalize_top_k,
          .balance_loss = config_.balance_loss,
          .has_noise_logits = config_.use_noisy_top_k,
          .noise = pass.random(layer_, Pass::Use::router_noise),
          .balance_weight = static_cast<float>(config_.balance_weight) * pass.layer_loss_share,
          .z_weight = static_cast<float>(config_.z_loss_weight) * pass.layer_loss_share,
          .scoring = config_.scoring,
          .groups = config_.num_groups,
          .top_groups = config_.top_groups,
          .selection_bias = pointer<float>(state_.selection_bias),
          .load_shares = pointer<float>(state_.load_shares)};
}

void MoeLayer::route(const Tensor& x, const Pass& pass, Saved& tape) const {
  tape.input = x;
  if (x.size(0) > 0) {
    const TraceRange range(Phase::router);
    tape.logits = kernels_.linear->forward(x, router_.value, {});
    tape.routing = kernels_.router->forward(tape.logits, router_spec(pass));
    if (pass.step_key && config_.capacity_factor > 0) {
      tape.kept = drop_past_capacity(tape.routing, config_.capacity_factor);
    }
  } else {
    tape.routing = {.experts = allocate(x, {0, config_.top_k}, at::kInt),
                    .gates = allocate(x, {0, config_.top_k}, at::kFloat)};
  }
  const TraceRange range(Phase::dispatch);
  const bool has_drops = tape.kept.defined();
  tape.route = dispatcher_->plan(has_drops ? tape.kept : tape.routing.experts, has_drops);
}

void MoeLayer::send(Saved& tape) const {
  const LayerRange layer(layer_);
  const TraceRange range(Phase::dispatch);
  tape.gates = tape.route->dispatch(tape.routing.gates);
  tape.rows = tape.route->dispatch(tape.input);
  if (!uses_shared(tape)) return;
  const TraceRange computing(Phase::experts);
  tape.shared = kernels_.experts->forward(all_to_one_expert(tape.input), shared_);
}

Tensor MoeLayer::run_experts(Saved& tape) const {
  const Tensor gates = await(tape.gates, Phase::dispatch);
  Tensor rows = await(tape.rows, Phase::dispatch);
  const ReceivedTokens& workload = tape.route->received();
  tape.batch = {rows, workload.experts, gates, workload.assignments, workload.parts};
  if (workload.assignments == 0) return rows;  // there are none, and they stand for the result

  const TraceRange range(Phase::experts);
  ExpertOutput output = kernels_.experts->forward(tape.batch, experts_);
  tape.saved = std::move(output.saved);
  return output.rows;
}

void MoeLayer::serve(Saved& tape) const {
  const LayerRange layer(layer_);
  const Tensor output = run_experts(tape);
  const TraceRange range(Phase::combine);
  tape.rows = tape.route->combine_results(output);
}

Tensor MoeLayer::receive(Saved& tape) const {
  const Tensor routed = await(tape.rows, Phase::combine);
  return uses_shared(tape) ? std::exchange(tape.shared.rows, {}).add_(routed) : routed;
}

void MoeLayer::send_backward(const Tensor& d_y, Saved& tape) const {
  const LayerRange layer(layer_);
  const TraceRange range(Phase::dispatch);
  tape.d_output = tape.route->dispatch(d_y);
  if (!uses_shared(tape)) return;
  const TraceRange computing(Phase::experts);
  tape.shared = {
      kernels_.experts->backward(d_y, all_to_one_expert(tape.input), tape.shared.saved, shared_)
          .rows};
}

void MoeLayer::serve_backward(Saved& tape) const {
  const LayerRange layer(layer_);
  if (!tape.batch.rows.defined()) run_experts(tape);
  const Tensor d_output = await(tape.d_output, Phase::dispatch);
  ExpertGradients gradients{tape.batch.rows, tape.batch.gates};
  if (tape.batch.assignments > 0) {
    const TraceRange range(Phase::experts);
    gradients = kernels_.experts->backward(d_output, std::exchange(tape.batch, {}),
                                           std::exchange(tape.saved, {}), experts_);
  }
  const TraceRange range(Phase::combine);
  tape.gates = tape.route->combine(gradients.gates);
  tape.rows = tape.route->combine_results(gradients.rows);
}

Tensor MoeLayer::receive_backward(const Pass& pass, Saved& tape) const {
  const Tensor d_gates = await(tape.gates, Phase::combine);
  Tensor d_x = await(tape.rows, Phase::combine);
  if (uses_shared(tape)) d_x.add_(tape.shared.rows);
  if (d_x.size(0) > 0) {
    const TraceRange range(Phase::router);
    const Tensor d_logits =
        kernels_.router->backward(d_gates, tape.logits, tape.routing, router_spec(pass));
    kernels_.linear->backward(d_logits, tape.input, router_, {}, d_x);
  }
  return d_x;
}

Tensor MoeLayer::forward(const Tensor& x, const Pass& pass, Saved& tape) const {
  route(x, pass, tape);
  send(tape);
  serve(tape);
  return receive(tape);
}

Tensor MoeLayer::backward(const Tensor& d_y, const Pass& pass, Saved& tape) const {
  send_backward(d_y, tape);
  serve_backward(tape);
  return receive_backward(pass, tape);
}

}  // namespace conclave
