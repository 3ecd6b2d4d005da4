#include "core/model/transformer.h"

#include <ATen/ops/arange.h>

#include "core/kernels/ops/token_blocks.h"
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
      dropout_(spec.model.dropout),
      embedding_multiplier_(embedding_multiplier(spec.model, context.parameters.compute_type())),
      residual_multiplier_(static_cast<float>(spec.model.residual_multiplier)),
      compute_type_(context.parameters.compute_type()),
      token_embedding_(context, "token_embedding",
                       part.has_embedding() || (part.has_head && spec.model.tie_embeddings)),
      position_embedding_(context.parameters.at_if(
          part.has_embedding() && spec.model.positions == Positions::learned,
          "position_embedding")),
      head_(spec, context, part) {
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
  start_head(state, 0, objective, totals);
  run_head(state);
  finish_head(state, totals);
}

void Transformer::start_head(MicroBatchState& state, int64_t lent, const Objective& objective,
                             const Totals& totals) const {
  state.head = head_.start(std::exchange(state.stream, {}), state.batch, lent, objective, totals);
}

void Transformer::run_head(MicroBatchState& state) const {
  head_.run(part_.has_head ? state.head.kept : state.head.lent, state.batch);
}

void Transformer::finish_head(MicroBatchState& state, const Totals& totals) const {
  state.d_branch =
      head_.finish(std::exchange(state.head, {}), state.batch, totals, state.d_residual);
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
  Tensor positions = state.batch.positions;
  if (position_embedding_.is_trained() && !positions.defined())
    positions = at::arange(inputs.size(1), inputs.options()).repeat({inputs.size(0)});
  for_each_block(inputs.numel(), kernels_.token_block, [&](int64_t first, int64_t count) {
    const Tensor rows = d_embedded.narrow(0, first, count);
    token_embedding_.add_embedding_gradient(rows, inputs.flatten().narrow(0, first, count));
    if (position_embedding_.is_trained())
      kernels_.rows->scatter_add(rows, positions.narrow(0, first, count), position_embedding_.grad);
  });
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

void Transformer::head_alone(MicroBatchState& state, const Totals* totals) const {
  head_.infer(std::exchange(state.stream, {}), state.batch, totals);
}

SequenceState Transformer::new_sequence() const {
  SequenceState sequence;
  sequence.mixers.resize(part_.first_layer);
  for (const Block& own : blocks_)
    sequence.mixers.push_back(own.mixer() ? own.mixer()->new_state() : nullptr);
  return sequence;
}

Tensor Transformer::look_up(const Batch& batch) const {
  const Tensor& inputs = batch.inputs;
  const Weight& table = token_embedding_.weight();
  const Tensor embedded =
      table.format ? kernels_.rows->gather_decoded(table, inputs.flatten(), compute_type_)
                   : kernels_.rows->gather_sum(table.value, inputs.view({-1, 1}));
  if (position_embedding_.defined() && batch.positions.defined()) {
    embedded.add_(
        kernels_.rows->gather_sum(position_embedding_.value, batch.positions.unsqueeze(1)));
  } else if (position_embedding_.defined()) {
    embedded.view({inputs.size(0), inputs.size(1), embedded.size(1)})
        .add_(position_embedding_.value.narrow(0, 0, inputs.size(1)));
  }
  return embedded;
}

}  // namespace conclave
