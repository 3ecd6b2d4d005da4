#include "core/model/moe_layer.h"

#include "core/kernels/trace.h"

namespace conclave {

ExpertWeights expert_weights(const MoeConfig& moe, const Parameters& parameters, int64_t layer) {
  const std::string prefix = layer_prefix(layer) + "moe.experts.";
  return {parameters[prefix + "up"], parameters[prefix + "down"], moe.activation};
}

MoeLayer::MoeLayer(const MoeConfig& moe, const Parameters& parameters, int64_t layer,
                   const Kernels& kernels, const Dispatcher& dispatcher)
    : config_(moe),
      layer_(layer),
      kernels_(kernels),
      dispatcher_(dispatcher),
      router_(parameters[layer_prefix(layer) + "moe.router"]),
      experts_(expert_weights(moe, parameters, layer)) {}

RouterSpec MoeLayer::router_spec(const Pass& pass) const {
  return {.experts = config_.num_experts,
          .top_k = config_.top_k,
          .normalize = config_.normalize_top_k,
          .balance_loss = config_.balance_loss,
          .has_noise_logits = config_.use_noisy_top_k,
          .noise = pass.random(layer_, Pass::Use::router_noise),
          .balance_weight = static_cast<float>(config_.balance_weight) * pass.layer_loss_share,
          .z_weight = static_cast<float>(config_.z_loss_weight) * pass.layer_loss_share};
}

Tensor MoeLayer::forward(const Tensor& x, const Pass& pass, Tape& tape) const {
  const TraceRange range("moe");
  if (x.size(0) > 0) {
    tape.logits = kernels_.linear->forward(x, router_.value, {});
    tape.routing = kernels_.router->forward(tape.logits, router_spec(pass));
  } else {
    tape.routing = {.experts = allocate(x, {0, config_.top_k}, at::kInt),
                    .gates = allocate(x, {0, config_.top_k}, at::kFloat)};
  }

  tape.route = dispatcher_.plan(tape.routing.experts);
  tape.batch = {.rows = tape.route->dispatch(x),
                .experts = tape.route->experts(),
                .gates = tape.route->dispatch(tape.routing.gates),
                .assignments = tape.route->assignments()};
  ExpertOutput output{.rows = tape.batch.rows};  // stands for the result if no token came here
  if (tape.batch.assignments > 0) output = kernels_.experts->forward(tape.batch, experts_);
  tape.saved = std::move(output.saved);
  return tape.route->combine(output.rows);
}

Tensor MoeLayer::backward(const Tensor& d_y, const Tensor& x, const Pass& pass,
                          const Tape& tape) const {
  const TraceRange range("moe backward");
  const Tensor d_output = tape.route->dispatch(d_y);
  ExpertGradients gradients{tape.batch.rows, tape.batch.gates};
  if (tape.batch.assignments > 0) {
    gradients = kernels_.experts->backward(d_output, tape.batch, tape.saved, experts_);
  }
  Tensor d_x = tape.route->combine(gradients.rows);
  const Tensor d_gates = tape.route->combine(gradients.gates);

  if (x.size(0) > 0) {
    const Tensor d_logits =
        kernels_.router->backward(d_gates, tape.logits, tape.routing, router_spec(pass));
    kernels_.linear->backward(d_logits, x, router_, {}, d_x);
  }
  return d_x;
}

}  // namespace conclave
