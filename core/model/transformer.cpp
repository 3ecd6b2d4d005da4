#include "core/model/transformer.h"

#include <ATen/ops/arange.h>

#include "core/kernels/support/trace.h"
#include "core/model/layers/attention/rope_table.h"

namespace conclave {
namespace {

DeferredProducts* later_of_feed_forward(int64_t layer, MicroBatchState& state) {
  return state.deferred.empty() ? nullptr : &state.deferred[layer].of_feed_forward;
}

DeferredProducts* later_of_mixer(int64_t layer, MicroBatchState& state) {
  return state.deferred.empty() ? nullptr : &state.deferred[layer].of_mixer;
}

float embedding_multiplier(const ModelConfig& model, at::ScalarType type) {
  const auto exact = static_cast<float>(model.embedding_multiplier);
  const bool rounds = model.round_embedding_multiplier && type == at::kBFloat16;
  return rounds ? static_cast<float>(at::BFloat16(exact)) : exact;
}

}  // namespace

Transformer::Transformer(const ModelSpec& spec, LayerContext context, const ModelPart& part)
    : kernels_(context.kernels),
      part_(part),
      vocabulary_(spec.model.vocab_size),
      dropout_(spec.model.dropout),
      embedding_multiplier_(embedding_multiplier(spec.model, context.parameters.compute_type())),
      residual_multiplier_(static_cast<float>(spec.model.residual_multiplier)),
      logits_divisor_(spec.model.logits_divisor),
      logit_cap_(static_cast<float>(spec.model.logit_cap)),
      compute_type_(context.parameters.compute_type()),
      token_embedding_(context, "token_embedding",
                       part.has_embedding() || (part.has_head && spec.model.tie_embeddings)),
      position_embedding_(context.parameters.at_if(
          part.has_embedding() && spec.model.positions == Positions::learned,
          "position_embedding")),
      final_norm_(context, "final_norm", spec.model.norm_eps, part.has_head),
      head_(context, part.has_head && spec.model.tie_embeddings ? "token_embedding" : "head",
            part.has_head) {
  context.rope = std::make_shared<RopeTables>(context.parameters.device());
  for (int64_t layer = part.first_layer; layer < part.end_layer; ++layer) {
    blocks_.emplace_back(spec, layer, context);
  }
}

void Transformer::embed(MicroBatchState& state) const {
  state.saved.resize(part_.end_layer);
  state.stream = {.branch = look_up(state.batch),
                  .dropout = state.batch.dropout(dropout_, embedding_multiplier_, 0,
                                                 Batch::Use::embedding_dropout)};
}

void Transformer::expect_stream(MicroBatchState& state) const {
  state.saved.resize(part_.end_layer);
  state.stream.dropout = state.batch.dropout(dropout_, residual_multiplier_, part_.first_layer - 1,
                                             Batch::Use::moe_dropout);
}

void Transformer::start(int64_t layer, MicroBatchState& state, const Totals* totals) const {
  const LayerRange range(layer);
  block(layer).start(std::exchange(state.stream, {}), state.batch, state.saved[layer]);
  if (!totals) return;
  const FeedForwardLayer::Saved& routed = state.saved[layer].feed_forward;
  totals->add_routing(layer, routed, *kernels_.router);
  if (totals->by_token) totals->by_token->add(layer, state.batch.inputs, routed.routing.experts);
}

// The pieces between a block's first and last go straight to MoeLayer's of the same names.
void Transformer::dispatch(int64_t layer, MicroBatchState& state) const {
  const LayerRange range(layer);
  block(layer).feed_forward().dispatch(state.saved[layer].feed_forward);
}

void Transformer::run_experts(int64_t layer, MicroBatchState& state) const {
  const LayerRange range(layer);
  block(layer).feed_forward().run_experts(state.saved[layer].feed_forward);
}

void Transformer::finish(int64_t layer, MicroBatchState& state) const {
  const LayerRange range(layer);
  state.stream = block(layer).finish(state.batch, state.saved[layer]);
}

void Transformer::head_and_loss(MicroBatchState& state, const Objective& objective,
                                const Totals& totals) const {
  if (state.stream.branch.size(0) == 0) {
    state.d_branch = std::exchange(state.stream, {}).branch;  // the gradient has no rows either
    return;
  }
  const TraceRange range(Phase::head);
  const NormOutput normed = head_input(std::exchange(state.stream, {}));
  const HeadResult head = train_head(normed.output, state.batch, objective, totals);
  totals.add_losses(head.losses);
  if (logits_divisor_ != 1) head.d_x.div_(logits_divisor_);
  state.d_residual = normed.residual.new_zeros(normed.residual.sizes());
  state.d_branch = final_norm_.backward(head.d_x, normed, state.d_residual);
}

void Transformer::start_backward(int64_t layer, MicroBatchState& state) const {
  const LayerRange range(layer);
  block(layer).start_backward(std::exchange(state.d_branch, {}), state.d_residual,
                              state.saved[layer], later_of_feed_forward(layer, state));
}

void Transformer::run_experts_backward(int64_t layer, MicroBatchState& state) const {
  const LayerRange range(layer);
  block(layer).feed_forward().run_experts_backward(state.saved[layer].feed_forward,
                                                   later_of_feed_forward(layer, state));
}

void Transformer::finish_backward(int64_t layer, MicroBatchState& state) const {
  const LayerRange range(layer);
  state.d_branch = block(layer).finish_backward(state.d_residual, state.batch, state.saved[layer],
                                                later_of_mixer(layer, state));
  state.saved[layer] = {};
}

void Transformer::embed_backward(MicroBatchState& state) const {
  const Tensor d_embedded = std::exchange(state.d_branch, {});
  state.d_residual.reset();
  state.saved = std::vector<Block::Saved>();
  state.block_inputs = std::vector<ResidualStream>();
  if (d_embedded.size(0) == 0) return;

  const Tensor& inputs = state.batch.inputs;
  token_embedding_.add_embedding_gradient(d_embedded, inputs.flatten());
  if (position_embedding_.is_trained()) {
    const Tensor positions =
        state.batch.documents
            ? state.batch.documents->positions
            : at::arange(inputs.size(1), inputs.options()).repeat({inputs.size(0)});
    kernels_.rows->scatter_add(d_embedded, positions, position_embedding_.grad);
  }
}

void Transformer::add_weight_gradients(int64_t layer, MicroBatchState& state) {
  const auto run = [](Phase phase, DeferredProducts& products) {
    const TraceRange range(phase);
    for (const std::function<void()>& product : std::exchange(products, {})) product();
  };
  run(Phase::experts, state.deferred[layer].of_feed_forward);
  run(Phase::attention, state.deferred[layer].of_mixer);
}

void Transformer::save_input(int64_t layer, MicroBatchState& state) {
  state.block_inputs.resize(state.saved.size());
  state.block_inputs[layer] = state.stream;
}

void Transformer::drop_activations(int64_t layer, MicroBatchState& state) {
  if (!state.block_inputs.empty()) return state.saved[layer].drop_recomputable();
  state.saved[layer] = {};
}

void Transformer::recompute(int64_t layer, MicroBatchState& state) const {
  state.stream = std::exchange(state.block_inputs[layer], {});
  start(layer, state, nullptr);
  dispatch(layer, state);
}

NormOutput Transformer::head_input(const ResidualStream& stream) const {
  return final_norm_.forward(stream, logits_divisor_);
}

void Transformer::head_alone(MicroBatchState& state, const Totals* totals) const {
  const Batch& batch = state.batch;
  if (state.stream.branch.size(0) == 0) {
    if (batch.logits) *batch.logits = allocate(batch.inputs, {0, vocabulary_}, at::kFloat);
    return;
  }
  const Tensor x = head_input(std::exchange(state.stream, {})).output;
  if (batch.logits) {
    const Tensor wanted = batch.continued ? x.slice(0, -1) : x;
    *batch.logits = kernels_.linear->forward(wanted, head_.weight(), {}).to(at::kFloat);
    // In fp64, so that ATen's vector and scalar loops give the same fp32 value.
    if (logit_cap_ > 0)
      *batch.logits =
          batch.logits->to(at::kDouble).div_(logit_cap_).tanh_().mul_(logit_cap_).to(at::kFloat);
  }
  if (!batch.targets.defined()) return;
  const Tensor trained = with_targets(x, batch);
  const Tensor losses =
      kernels_.head->run(trained, head_.weight(), batch.targets.flatten(), {}, logit_cap_).losses;
  totals->add_losses(losses);
  if (batch.losses.defined()) batch.losses.copy_(losses);
}

SequenceState Transformer::new_sequence() const {
  SequenceState sequence;
  sequence.mixers.resize(part_.first_layer);
  for (const Block& own : blocks_)
    sequence.mixers.push_back(own.mixer() ? own.mixer()->new_state() : nullptr);
  return sequence;
}

Tensor Transformer::with_targets(const Tensor& x, const Batch& batch) const {
  return batch.trained_tokens.defined() ? kernels_.rows->gather_sum(x, batch.trained_tokens) : x;
}

HeadResult Transformer::train_head(const Tensor& x, const Batch& batch, const Objective& objective,
                                   const Totals& totals) const {
  const Tensor trained = with_targets(x, batch);
  const Tensor targets = batch.targets.flatten();
  const Weight& matrix = head_.weight();
  const Weighting weighting = objective.weigh(batch, [&] {
    return kernels_.head->run(trained, matrix, targets, {}, logit_cap_).losses.neg_();
  });
  totals.add_metrics(weighting.metrics);
  HeadResult result = kernels_.head->run(trained, matrix, targets, weighting.weights, logit_cap_);
  head_.add_head_gradient(trained, targets, weighting.weights, result.losses, logit_cap_);
  if (batch.target_slots.defined())
    result.d_x = kernels_.rows->gather_sum(result.d_x, batch.target_slots);
  return result;
}

Tensor Transformer::look_up(const Batch& batch) const {
  const Tensor& inputs = batch.inputs;
  const Weight& table = token_embedding_.weight();
  const Tensor embedded =
      table.format ? kernels_.rows->gather_decoded(table, inputs.flatten(), compute_type_)
                   : kernels_.rows->gather_sum(table.value, inputs.view({-1, 1}));
  if (position_embedding_.defined() && batch.documents) {
    embedded.add_(kernels_.rows->gather_sum(position_embedding_.value,
                                            batch.documents->positions.unsqueeze(1)));
  } else if (position_embedding_.defined()) {
    const int64_t position = batch.continued ? batch.continued->length : 0;
    embedded.view({inputs.size(0), inputs.size(1), embedded.size(1)})
        .add_(position_embedding_.value.narrow(0, position, inputs.size(1)));
  }
  return embedded;
}

}  // namespace conclave
