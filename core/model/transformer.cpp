#include "core/model/transformer.h"

#include <ATen/ops/zeros.h>

#include "core/kernels/trace.h"

namespace conclave {
namespace {

Tensor inputs_of(const Tensor& tokens) { return tokens.slice(1, 0, -1).contiguous(); }
Tensor targets_of(const Tensor& tokens) { return tokens.slice(1, 1).contiguous().flatten(); }

void record(const Routing& routing, int64_t layer, const Totals& totals) {
  if (!routing.losses.defined()) return;
  totals.router_losses.add_(routing.losses);
  totals.expert_tokens[layer].add_(routing.counts);
}

}  // namespace

Totals::Totals(int64_t layers, int64_t experts, at::Device device)
    : all(at::zeros({3 + layers * experts}, at::device(device).dtype(at::kDouble))),
      cross_entropy(all[0]),
      router_losses(all.slice(0, 1, 3)),
      expert_tokens(all.slice(0, 3).view({layers, experts})) {}

Transformer::Transformer(const Config& config, const Parameters& parameters, const Kernels& kernels,
                         const Dispatcher& dispatcher)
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
    blocks_.emplace_back(config, parameters, layer, rope, kernels, dispatcher);
  }
}

void Transformer::train(const Tensor& tokens, const Pass& pass, float loss_scale,
                        const Totals& totals) const {
  const Tensor inputs = inputs_of(tokens);
  const bool has_tokens = inputs.numel() > 0;
  std::vector<Block::Tape> tapes(blocks_.size());
  std::vector<Stream> block_inputs(blocks_.size());  // kept instead of the tapes, to recompute them

  Stream stream{.branch = embed(inputs, 0),
                .dropout = pass.dropout(dropout_, 0, Pass::Use::embedding_dropout)};
  for (int64_t layer = 0; layer < std::ssize(blocks_); ++layer) {
    if (recompute_) block_inputs[layer] = stream;
    stream = blocks_[layer].forward(stream, pass, tapes[layer]);
    record(tapes[layer].moe.routing, layer, totals);
    if (recompute_) tapes[layer] = {};
  }

  Tensor d_branch = stream.branch;
  const Tensor d_residual = d_branch.new_zeros(d_branch.sizes(), at::kFloat);
  if (has_tokens) {
    const TraceRange range("head");
    const Normed normed = kernels_.norm->forward(stream, final_norm_.value, eps_);
    stream = {};
    const HeadResult head =
        kernels_.head->run(normed.output, head_, targets_of(tokens), loss_scale);
    totals.cross_entropy.add_(head.losses.sum(at::kDouble));
    d_branch = kernels_.norm->backward(head.d_x, normed, final_norm_, eps_, d_residual);
  }

  for (int64_t layer = std::ssize(blocks_) - 1; layer >= 0; --layer) {
    Block::Tape tape = std::move(tapes[layer]);
    if (recompute_)
      stream = blocks_[layer].forward(std::exchange(block_inputs[layer], {}), pass, tape);
    d_branch = blocks_[layer].backward(d_branch, d_residual, pass, tape);
  }
  if (has_tokens) embed_backward(d_branch, inputs);
}

void Transformer::evaluate(const Tensor& tokens, const Totals& totals) const {
  const Pass pass{.length = tokens.size(1) - 1};
  Stream stream{.branch = embed(inputs_of(tokens), 0)};
  for (int64_t layer = 0; layer < std::ssize(blocks_); ++layer) {
    Block::Tape tape;
    stream = blocks_[layer].forward(stream, pass, tape);
    record(tape.moe.routing, layer, totals);
  }
  if (tokens.size(0) == 0) return;
  const Tensor x = kernels_.norm->forward(stream, final_norm_.value, eps_).output;
  const HeadResult head = kernels_.head->run(x, {.value = head_.value}, targets_of(tokens), 0);
  totals.cross_entropy.add_(head.losses.sum(at::kDouble));
}

Tensor Transformer::extend(const Tensor& tokens, Cache& cache) const {
  cache.layers.resize(blocks_.size());
  Stream stream{.branch = embed(tokens.view({1, -1}), cache.length)};
  for (size_t layer = 0; layer < blocks_.size(); ++layer) {
    stream = blocks_[layer].extend(stream, cache.length, cache.layers[layer]);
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
    position_embedding_.grad.narrow(0, 0, inputs.size(1))
        .add_(d_embedded.view({inputs.size(0), inputs.size(1), -1}).sum(0, false, at::kFloat));
  }
}

}  // namespace conclave
