#include "core/model/block.h"

#include "core/kernels/support/trace.h"

namespace conclave {

Block::Block(const Config& config, const Parameters& parameters, int64_t layer, const Tensor& rope,
             const Kernels& kernels, SharedDispatcher dispatcher)
    : kernels_(kernels),
      layer_(layer),
      dropout_(config.model.dropout),
      eps_(static_cast<float>(config.model.norm_eps)),
      attention_norm_(parameters[layer_prefix(layer) + "attention_norm"]),
      moe_norm_(parameters[layer_prefix(layer) + "moe_norm"]),
      attention_(config.model, parameters, layer_prefix(layer) + "attention.", rope, kernels),
      moe_(config.moe, parameters, layer, kernels, std::move(dispatcher)) {}

void Block::route(const ResidualStream& input, const Pass& pass, Saved& tape) const {
  const LayerRange layer(layer_);
  if (input.branch.size(0) == 0) return moe_.route(input.branch, pass, tape.moe);

  tape.attention_input = kernels_.norm->forward(input, attention_norm_.value, eps_);
  const ResidualStream middle{
      tape.attention_input.residual,
      attention_.forward(tape.attention_input.output, pass.length, tape.attention),
      pass.dropout(dropout_, layer_, Pass::Use::attention_dropout)};
  tape.moe_input = kernels_.norm->forward(middle, moe_norm_.value, eps_);
  moe_.route(tape.moe_input.output, pass, tape.moe);
}

ResidualStream Block::receive(const Pass& pass, Saved& tape) const {
  const LayerRange layer(layer_);
  return {tape.moe_input.residual, moe_.receive(tape.moe),
          pass.dropout(dropout_, layer_, Pass::Use::moe_dropout)};
}

Tensor Block::receive_backward(const Tensor& d_residual, const Pass& pass, Saved& tape) const {
  const LayerRange layer(layer_);
  Tensor gradient = moe_.receive_backward(pass, tape.moe);
  if (gradient.size(0) == 0) return gradient;

  gradient = kernels_.norm->backward(gradient, tape.moe_input, moe_norm_, eps_, d_residual);
  gradient =
      attention_.backward(gradient, tape.attention_input.output, pass.length, tape.attention);
  return kernels_.norm->backward(gradient, tape.attention_input, attention_norm_, eps_, d_residual);
}

ResidualStream Block::decode(const ResidualStream& input, int64_t position,
                             KeyValueCache& cache) const {
  Normed normed = kernels_.norm->forward(input, attention_norm_.value, eps_);
  const Tensor attended = attention_.decode(normed.output, position, cache);
  normed = kernels_.norm->forward({normed.residual, attended}, moe_norm_.value, eps_);
  MoeLayer::Saved unused;
  return {normed.residual, moe_.forward(normed.output, {.length = attended.size(0)}, unused)};
}

}  // namespace conclave
