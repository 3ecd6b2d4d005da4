#include "core/model/transformer.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>

#include "core/kernels/support/gradients.h"
#include "core/kernels/support/trace.h"

namespace conclave {
namespace {

Tensor inputs_of(const Tensor& tokens) { return tokens.slice(1, 0, -1).contiguous(); }
Tensor targets_of(const Tensor& tokens) { return tokens.slice(1, 1).contiguous().flatten(); }

// In this unit, totals up to 2^31 do not depend on the order of their terms.
constexpr double loss_unit = 0x1p-22;

void record(const HeadResult& head, const Totals& totals) {
  totals.cross_entropy.add_(in_units(head.losses, loss_unit).sum());
}

void record(const MoeLayer::Saved& tape, int64_t layer, const Totals& totals) {
  if (!tape.routing.losses.defined()) return;
  totals.router_losses[layer].add_(in_units(tape.routing.losses, loss_unit));
  totals.expert_tokens[layer].add_(tape.routing.counts);
  if (tape.kept.defined()) totals.dropped.add_(tape.kept.lt(0).sum());
}

}  // namespace

Totals::Totals(int64_t layers, int64_t experts, at::Device device)
    : all(at::zeros({2 + layers * (3 + experts)}, at::device(device).dtype(at::kDouble))),
      cross_entropy(all[0]),
      dropped(all[1]),
      router_losses(all.narrow(0, 2, 3 * layers).view({layers, 3})),
      expert_tokens(all.slice(0, 2 + 3 * layers).view({layers, experts})) {}

Transformer::Transformer(const Config& config, const Parameters& parameters, const Kernels& kernels,
                         const std::vector<SharedDispatcher>& dispatchers)
    : kernels_(kernels),
      dropout_(config.model.dropout),
      eps_(static_cast<float>(config.model.norm_eps)),
      recompute_(config.train.recompute),
      token_embedding_(parameters["token_embedding"]),
      position_embedding_(parameters["position_embedding"]),
      final_norm_(parameters["final_norm"]),
      head_(config.model.tie_embeddings ? token_embedding_ : parameters["head"]) {
  const Tensor rope = make_rope_table(config.model, head_.value.device());
  for (int64_t layer = 0; layer < config.model.num_layers; ++layer) {
    blocks_.emplace_back(config, parameters, layer, rope, kernels, dispatchers[layer]);
  }
}

// One micro-batch on its way through the model and back.
struct Transformer::MicroBatchState : TrainingBatch {
  std::vector<Block::Saved> tapes;
  std::vector<ResidualStream> block_inputs;  // kept instead of the tapes, to recompute them
  Tensor d_residual;
};

// One pair goes forward while the pair before it comes back, and frees its activations as fast as
// the new one's grow. Each inner loop takes a trip as far as its next exchange, which it starts.
void Transformer::train(std::span<const TrainingBatch> batches, float loss_scale,
                        const Totals& totals, const UnitHooks& hooks) const {
  const int64_t last = std::ssize(blocks_) - 1;
  hooks.needs_weights(layer_unit(0));
  for (std::vector<MicroBatchState> returning; !batches.empty() || !returning.empty();) {
    std::vector<MicroBatchState> leaving;
    for (; leaving.size() < 2 && !batches.empty(); batches = batches.subspan(1)) {
      MicroBatchState& trip =
          leaving.emplace_back(MicroBatchState{batches[0], std::vector<Block::Saved>(last + 1)});
      const Dropout dropout = trip.pass.dropout(dropout_, 0, Pass::Use::embedding_dropout);
      enter(0, {.branch = embed(inputs_of(trip.tokens), 0), .dropout = dropout}, totals, trip);
    }
    for (int64_t layer = 0, back = last; layer <= last; ++layer, --back) {
      if (leaving.empty()) hooks.has_gradients(layer_unit(back + 1));
      for (MicroBatchState& trip : leaving) blocks_[layer].moe().send(trip.tapes[layer].moe);
      for (MicroBatchState& trip : returning)
        blocks_[back].moe().serve_backward(trip.tapes[back].moe);
      for (MicroBatchState& trip : leaving) blocks_[layer].moe().serve(trip.tapes[layer].moe);
      for (MicroBatchState& trip : returning) leave_backward(back, trip);
      hooks.needs_weights(layer_unit(layer + 1));
      for (MicroBatchState& trip : leaving) leave(layer, loss_scale, totals, trip);
    }
    returning = std::move(leaving);
  }
  hooks.has_gradients(0);
}

void Transformer::leave(int64_t layer, float loss_scale, const Totals& totals,
                        MicroBatchState& trip) const {
  ResidualStream stream = blocks_[layer].receive(trip.pass, trip.tapes[layer]);
  if (recompute_) trip.tapes[layer] = {};
  if (layer + 1 < std::ssize(blocks_)) return enter(layer + 1, stream, totals, trip);
  enter_backward(layer, head_and_loss(std::move(stream), loss_scale, totals, trip), trip);
}

void Transformer::leave_backward(int64_t layer, MicroBatchState& trip) const {
  const Tensor d_branch =
      blocks_[layer].receive_backward(trip.d_residual, trip.pass, trip.tapes[layer]);
  trip.tapes[layer] = {};
  if (layer > 0) return enter_backward(layer - 1, d_branch, trip);
  if (d_branch.size(0) > 0) embed_backward(d_branch, inputs_of(trip.tokens));
}

void Transformer::enter(int64_t layer, const ResidualStream& input, const Totals& totals,
                        MicroBatchState& trip) const {
  if (recompute_) trip.block_inputs.push_back(input);
  blocks_[layer].route(input, trip.pass, trip.tapes[layer]);
  record(trip.tapes[layer].moe, layer, totals);
}

// The head and its loss. Returns the gradient of the stream's branch.
Tensor Transformer::head_and_loss(ResidualStream stream, float loss_scale, const Totals& totals,
                                  MicroBatchState& trip) const {
  if (stream.branch.size(0) == 0) return stream.branch;
  const TraceRange range(Phase::head);
  const Normed normed = kernels_.norm->forward(std::exchange(stream, {}), final_norm_.value, eps_);
  const HeadResult head =
      kernels_.head->run(normed.output, head_, targets_of(trip.tokens), loss_scale);
  record(head, totals);
  trip.d_residual = normed.residual.new_zeros(normed.residual.sizes());
  return kernels_.norm->backward(head.d_x, normed, final_norm_, eps_, trip.d_residual);
}

void Transformer::enter_backward(int64_t layer, const Tensor& d_branch,
                                 MicroBatchState& trip) const {
  if (recompute_) {
    blocks_[layer].route(std::exchange(trip.block_inputs[layer], {}), trip.pass, trip.tapes[layer]);
    blocks_[layer].moe().send(trip.tapes[layer].moe);
  }
  blocks_[layer].moe().send_backward(d_branch, trip.tapes[layer].moe);
}

Tensor Transformer::infer(const Tensor& inputs, const Totals* totals) const {
  const Pass pass{.length = inputs.size(1)};
  ResidualStream stream{.branch = embed(inputs, 0)};
  for (int64_t layer = 0; layer < std::ssize(blocks_); ++layer) {
    Block::Saved tape;
    blocks_[layer].route(stream, pass, tape);
    blocks_[layer].moe().send(tape.moe);
    blocks_[layer].moe().serve(tape.moe);
    stream = blocks_[layer].receive(pass, tape);
    if (totals) record(tape.moe, layer, *totals);
  }
  if (inputs.size(0) == 0) return stream.branch;
  return kernels_.norm->forward(stream, final_norm_.value, eps_).output;
}

Tensor Transformer::logits(const Tensor& inputs) const {
  const Tensor x = infer(inputs, nullptr);
  if (x.size(0) == 0) return allocate(x, {0, head_.value.size(0)}, at::kFloat);
  return kernels_.linear->forward(x, head_.value, {}).to(at::kFloat);
}

void Transformer::evaluate(const Tensor& tokens, const Totals& totals) const {
  const Tensor x = infer(inputs_of(tokens), &totals);
  if (tokens.size(0) == 0) return;
  record(kernels_.head->run(x, {.value = head_.value}, targets_of(tokens), 0), totals);
}

Tensor Transformer::decode(const Tensor& tokens, Cache& cache) const {
  cache.layers.resize(blocks_.size());
  ResidualStream stream{.branch = embed(tokens.view({1, -1}), cache.length)};
  for (size_t layer = 0; layer < blocks_.size(); ++layer) {
    stream = blocks_[layer].decode(stream, cache.length, cache.layers[layer]);
  }
  cache.length += tokens.numel();
  const Tensor x = kernels_.norm->forward(stream, final_norm_.value, eps_).output;
  return kernels_.linear->forward(x.slice(0, -1), head_.value, {})[0].to(at::kFloat);
}

Tensor Transformer::embed(const Tensor& inputs, int64_t position) const {
  const Tensor embedded = kernels_.rows->collect(token_embedding_.value, inputs.view({-1, 1}));
  if (position_embedding_.defined()) {
    embedded.view({inputs.size(0), inputs.size(1), embedded.size(1)})
        .add_(position_embedding_.value.narrow(0, position, inputs.size(1)));
  }
  return embedded;
}

void Transformer::embed_backward(const Tensor& d_embedded, const Tensor& inputs) const {
  kernels_.rows->scatter_add(d_embedded, inputs.flatten(), token_embedding_.grad);
  if (position_embedding_.defined()) {
    const Tensor positions = at::arange(inputs.size(1), inputs.options()).repeat({inputs.size(0)});
    kernels_.rows->scatter_add(d_embedded, positions, position_embedding_.grad);
  }
}

}  // namespace conclave
