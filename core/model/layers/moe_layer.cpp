#include "core/model/layers/moe_layer.h"

#include "core/kernels/ops/token_blocks.h"
#include "core/kernels/support/trace.h"
#include "core/model/layers/repeated_tokens.h"
#include "core/model/token_share.h"

namespace conclave {
namespace {

template <class Result>
Result await(std::function<Result()>& pending, Phase phase) {
  const TraceRange range(phase);
  return std::exchange(pending, {})();
}

Tensor own_or(const Tensor& own, const Tensor& common) { return own.defined() ? own : common; }

}  // namespace

MoeLayer::MoeLayer(const MoeSpec& spec, int64_t layer, const std::string& prefix,
                   const LayerContext& context)
    : spec_(spec),
      layer_(layer),
      kernels_(context.kernels),
      dispatcher_(context.dispatchers.at(layer)),
      router_(context.parameters.at(prefix + "router")),
      router_bias_(context.parameters.at_if(spec.router_bias, prefix + "router_bias")),
      state_(spec, prefix, context.parameters),
      experts_(spec.expert(), prefix + "experts.", context),
      shared_gate_(context.parameters.at_if(spec.shared_gate, prefix + "shared.gate")),
      expert_scales_(context.parameters.at_if(spec.expert_scales, prefix + "expert_scales")),
      router_norm_(context, prefix + "router_norm", spec.norm_eps, spec.router_norm),
      shared_norm_(context, prefix + "shared.norm", spec.norm_eps, spec.has_shared_norms()),
      shared_output_norm_(context, prefix + "shared.output_norm", spec.norm_eps,
                          spec.has_shared_norms()),
      output_norm_(context, prefix + "output_norm", spec.norm_eps, spec.branch_norms) {
  if (spec.shared_experts > 0) shared_.emplace(spec.shared(), prefix + "shared.", context);
  if (spec.latent_dim == 0) return;
  latent_down_.emplace(context, prefix + "latent_down", spec.expert_bias);
  latent_up_.emplace(context, prefix + "latent_up", spec.expert_bias);
}

void MoeLayer::read_stream(const ResidualStream& stream, Saved& saved) const {
  if (router_norm_.exists()) saved.router_input = router_norm_.forward(stream).output;
  if (shared_norm_.exists()) saved.shared_input = shared_norm_.forward(stream).output;
}

void MoeLayer::add_stream_gradient(const NormOutput& normed, const Saved& saved,
                                   const Tensor& d_residual) const {
  if (router_norm_.exists()) router_norm_.backward(saved.router_input, normed, d_residual);
  if (shared_norm_.exists()) shared_norm_.backward(saved.shared_input, normed, d_residual);
}

void MoeLayer::start(const Tensor& x, const Batch& batch, Saved& saved) const {
  saved.input = x;
  route(x, batch, saved);
  const Routing& routing = saved.routing;
  Choices choices{routing.experts, routing.gates, routing.counts};
  if (x.size(0) > 0 && batch.step_key && spec_.capacity_factor > 0) {
    const TraceRange range(Phase::router);
    choices = drop_past_capacity(routing, spec_.capacity_factor,
                                 batch.share ? batch.share->firsts.back() : x.size(0));
    saved.kept = choices.experts;
  }
  const TraceRange range(Phase::dispatch);
  choices.gates = scaled(routing.gates, routing.experts);
  // The handle makes this micro-batch's all-to-alls. If every expert is here, it hands tensors
  // back.
  saved.handle = batch.repeats ? batch.repeats->plan(*dispatcher_, choices, *kernels_.rows)
                               : dispatcher_->plan(choices);
}

void MoeLayer::route(const Tensor& x, const Batch& batch, Saved& saved) const {
  if (x.size(0) == 0 && !batch.share) {
    saved.routing = {.experts = allocate(x, {0, spec_.top_k}, at::kInt),
                     .gates = allocate(x, {0, spec_.top_k}, at::kFloat)};
    return;
  }
  const TraceRange range(Phase::router);
  saved.logits = x.size(0) == 0 ? allocate(x, {0, router_.value.size(0)}, at::kFloat)
                                : kernels_.linear->forward(own_or(saved.router_input, x), router_,
                                                           router_bias_);
  if (spec_.router_norm) saved.logits.div_(logits_divisor());
  RouterShare share{kernels_.token_block};
  if (batch.share) {
    share.index = batch.share->link.index();
    share.gather = std::bind_front(&ContextLink::gather, &batch.share->link);
  }
  saved.routing = batch.share || share.token_block > 0
                      ? kernels_.router->forward_share(saved.logits, router_spec(batch), share)
                      : kernels_.router->forward(saved.logits, router_spec(batch));
}

void MoeLayer::dispatch(Saved& saved) const {
  const TraceRange range(Phase::dispatch);
  Tensor rows = saved.input;
  if (latent_down_) {
    const TraceRange computing(Phase::experts);
    rows = rows.size(0) > 0 ? latent_down_->forward(rows) : rows.new_empty({0, spec_.latent_dim});
  }
  saved.dispatched = saved.handle->dispatch(rows);
  // The shared experts run while the tokens are in flight, here and in `start_backward`.
  if (!runs_shared_experts(saved)) return;
  const TraceRange computing(Phase::experts);
  const Tensor x = own_or(saved.shared_input, saved.input);
  if (shared_gate_.defined()) {
    // In fp64, so that ATen's vector and scalar loops give the same fp32 value.
    const Tensor logits = kernels_.linear->forward(x, shared_gate_, {});
    saved.shared_gates = logits.to(at::kDouble).sigmoid_().to(at::kFloat);
  }
  saved.shared =
      kernels_.experts->forward(all_to_one_expert(x, saved.shared_gates), shared_->as_experts());
}

void MoeLayer::run_experts(Saved& saved) const {
  const Tensor output = receive_and_compute(saved, /*wants_output=*/true);
  const TraceRange range(Phase::combine);
  saved.output = saved.handle->combine(output);
}

// Waits for the dispatch, and returns the output of this rank's routed experts. Their products are
// in kernels/ops/experts.h.
Tensor MoeLayer::receive_and_compute(Saved& saved, bool wants_output) const {
  saved.received = await(saved.dispatched, Phase::dispatch);
  const TraceRange range(Phase::experts);
  return experts_.forward(saved.received, wants_output, saved.of_experts);
}

Tensor MoeLayer::finish(Saved& saved) const {
  const Tensor sum = await(saved.output, Phase::combine);
  if (sum.size(0) == 0) return saved.input;
  if (spec_.saves_routed_sum()) saved.routed_sum = sum;
  Tensor routed = routed_term(sum);
  if (!shared_) return routed;
  const Tensor shared = shared_output_norm_.exists() ? shared_output_norm_.of(saved.shared.rows)
                                                     : std::exchange(saved.shared.rows, {});
  return shared.add_(routed);
}

Tensor MoeLayer::routed_term(const Tensor& sum) const {
  if (!spec_.saves_routed_sum()) return sum;
  const TraceRange range(Phase::experts);
  const Tensor wide = latent_up_ ? latent_up_->forward(sum) : sum;
  return output_norm_.exists() ? output_norm_.of(wide) : wide;
}

Tensor MoeLayer::routed_term_backward(const Tensor& d_y, const Saved& saved,
                                      DeferredProducts* later) const {
  if (!spec_.saves_routed_sum()) return d_y;
  if (d_y.size(0) == 0) return d_y.new_empty({0, spec_.routed_width()});
  const TraceRange range(Phase::experts);
  const Tensor& sum = saved.routed_sum;
  Tensor d_wide = d_y;
  if (output_norm_.exists())
    d_wide = output_norm_.gradient_of(latent_up_ ? latent_up_->forward(sum) : sum, d_y);
  if (!latent_up_) return d_wide;
  Tensor d_sum;
  latent_up_->backward(d_wide, sum, d_sum, later);
  return d_sum;
}

void MoeLayer::start_backward(const Tensor& d_y, Saved& saved, DeferredProducts* later) const {
  const TraceRange range(Phase::dispatch);
  saved.d_output = saved.handle->dispatch_gradient(routed_term_backward(d_y, saved, later));
  if (!runs_shared_experts(saved)) return;
  const TraceRange computing(Phase::experts);
  const Tensor x = own_or(saved.shared_input, saved.input);
  const Tensor& gates = saved.shared_gates;
  const ExpertGradients gradients = kernels_.experts->backward(
      shared_output_norm_.exists() ? shared_output_norm_.gradient_of(saved.shared.rows, d_y) : d_y,
      all_to_one_expert(x, gates), saved.shared.saved, shared_->as_experts(), later);
  saved.shared = {gradients.rows};
  if (!shared_gate_.defined()) return;
  const Tensor d_logits = gates.neg().add_(1).mul_(gates).mul_(gradients.gates);
  kernels_.linear->backward(d_logits, x, shared_gate_, {}, saved.shared.rows);
}

void MoeLayer::run_experts_backward(Saved& saved, DeferredProducts* later) const {
  const bool is_recomputing = !saved.received.own.rows.defined();
  if (is_recomputing) receive_and_compute(saved, /*wants_output=*/false);
  const Tensor d_output = await(saved.d_output, Phase::dispatch);
  ExpertGradients gradients;
  {
    const TraceRange range(Phase::experts);
    gradients = experts_.backward(d_output, std::exchange(saved.received, {}),
                                  std::exchange(saved.of_experts, {}), later);
  }
  const TraceRange range(Phase::combine);
  saved.gradients = saved.handle->combine_gradients(gradients);
}

Tensor MoeLayer::finish_backward(const Batch& batch, Saved& saved) const {
  auto [d_x, d_gates] = await(saved.gradients, Phase::combine);
  if (d_x.size(0) == 0) return saved.input;
  if (latent_down_) {
    const TraceRange range(Phase::experts);
    const Tensor d_narrow = std::exchange(d_x, {});
    latent_down_->backward(d_narrow, saved.input, d_x, nullptr);
  }
  if (saved.shared_input.defined()) {
    saved.shared_input = saved.shared.rows;
  } else if (shared_) {
    d_x.add_(saved.shared.rows);
  }
  router_backward(d_gates, batch, saved, d_x);
  return d_x;
}

void MoeLayer::router_backward(const Tensor& d_gates, const Batch& batch, Saved& saved,
                               Tensor& d_x) const {
  const TraceRange range(Phase::router);
  const Routing& routing = saved.routing;
  if (expert_scales_.is_trained()) {
    const Tensor terms = d_gates.mul(routing.gates).mul_(spec_.routing_scale);
    for_each_block(terms.size(0), kernels_.token_block, [&](int64_t first, int64_t count) {
      kernels_.rows->scatter_add(terms.narrow(0, first, count).view({-1, 1}),
                                 routing.experts.narrow(0, first, count).flatten(),
                                 expert_scales_.grad.unsqueeze(1));
    });
  }
  const Tensor d_logits = kernels_.router->backward(scaled(d_gates, routing.experts), saved.logits,
                                                    routing, router_spec(batch));
  if (spec_.router_norm) d_logits.div_(logits_divisor());
  if (!saved.router_input.defined())
    return kernels_.linear->backward(d_logits, saved.input, router_, router_bias_, d_x);
  const Tensor x = std::exchange(saved.router_input, {});
  kernels_.linear->backward(d_logits, x, router_, router_bias_, saved.router_input);
}

HostWait MoeLayer::host_wait(int64_t tokens) const {
  const HostWait routed = experts_.host_wait(tokens * spec_.top_k);
  if (routed != HostWait::none || !shared_) return routed;
  return kernels_.experts->host_wait(shared_->as_experts(), tokens);
}

RouterSpec MoeLayer::router_spec(const Batch& batch) const {
  return {static_cast<const RouterConfig&>(spec_),
          batch.random(layer_, Batch::Use::router_noise),
          static_cast<float>(spec_.balance_weight) * batch.router_loss_scale,
          static_cast<float>(spec_.z_loss_weight) * batch.router_loss_scale,
          pointer<float>(state_.selection_bias.value),
          pointer<float>(state_.load_shares.value),
          batch.share ? batch.share->firsts.back() : 0};
}

double MoeLayer::logits_divisor() const { return std::sqrt(static_cast<double>(spec_.width)); }

Tensor MoeLayer::scaled(const Tensor& gates, const Tensor& experts) const {
  Tensor result = spec_.routing_scale == 1 ? gates : gates.mul(spec_.routing_scale);
  if (!expert_scales_.defined() || gates.size(0) == 0) return result;
  return kernels_.rows->gather_sum(expert_scales_.value.unsqueeze(1), experts.view({-1, 1}))
      .view_as(gates)
      .mul_(result);
}

bool MoeLayer::runs_shared_experts(const Saved& saved) const {
  return shared_ && saved.input.size(0) > 0;
}

}  // namespace conclave
