#include "core/model/block.h"

#include "core/model/layers/attention/gqa_layer.h"
#include "core/model/layers/attention/latent_layer.h"
#include "core/model/layers/dense_layer.h"
#include "core/model/layers/moe_layer.h"

namespace conclave {
namespace {

// There is an overload for each kind of layer in BlockSpec.

std::unique_ptr<const AttentionLayer> make_layer(const GqaSpec& spec, int64_t layer,
                                                 const LayerContext& context,
                                                 const std::shared_ptr<RopeTable>& rope) {
  return std::make_unique<GqaLayer>(spec, BlockNames(layer).attention, context, rope);
}

std::unique_ptr<const AttentionLayer> make_layer(const LatentSpec& spec, int64_t layer,
                                                 const LayerContext& context,
                                                 const std::shared_ptr<RopeTable>& rope) {
  return std::make_unique<LatentLayer>(spec, BlockNames(layer).attention, context, rope);
}

std::unique_ptr<const FeedForwardLayer> make_layer(const MlpSpec& spec, int64_t layer,
                                                   const LayerContext& context) {
  return std::make_unique<DenseLayer>(spec, BlockNames(layer).dense, context);
}

std::unique_ptr<const FeedForwardLayer> make_layer(const MoeSpec& spec, int64_t layer,
                                                   const LayerContext& context) {
  return std::make_unique<MoeLayer>(spec, layer, BlockNames(layer).feed_forward, context);
}

}  // namespace

Block::Block(const ModelSpec& spec, int64_t layer, const LayerContext& context,
             const std::shared_ptr<RopeTable>& rope)
    : kernels_(context.kernels),
      layer_(layer),
      dropout_(spec.model.dropout),
      multiplier_(static_cast<float>(spec.model.residual_multiplier)),
      eps_(static_cast<float>(spec.model.norm_eps)),
      attention_norm_(context.parameters.at(BlockNames(layer).block + "attention_norm")),
      feed_forward_norm_(context.parameters.at(BlockNames(layer).block + "moe_norm")),
      attention_(
          std::visit([&](const auto& kind) { return make_layer(kind, layer, context, rope); },
                     spec.blocks[layer].attention)),
      feed_forward_(std::visit([&](const auto& kind) { return make_layer(kind, layer, context); },
                               spec.blocks[layer].feed_forward)) {}

void Block::start(const ResidualStream& input, const Batch& batch, Saved& saved) const {
  if (input.branch.size(0) == 0) {
    return feed_forward_->start(input.branch, batch, saved.feed_forward);
  }
  saved.attention_input = kernels_.norm->forward(input, attention_norm_.value, eps_);
  const ResidualStream attended{
      saved.attention_input.residual,
      attention_->forward(saved.attention_input.output, batch, saved.attention),
      batch.dropout(dropout_, multiplier_, layer_, Batch::Use::attention_dropout)};
  saved.feed_forward_input = kernels_.norm->forward(attended, feed_forward_norm_.value, eps_);
  feed_forward_->start(saved.feed_forward_input.output, batch, saved.feed_forward);
}

ResidualStream Block::finish(const Batch& batch, Saved& saved) const {
  return {saved.feed_forward_input.residual, feed_forward_->finish(saved.feed_forward),
          batch.dropout(dropout_, multiplier_, layer_, Batch::Use::moe_dropout)};
}

Tensor Block::finish_backward(const Tensor& d_residual, const Batch& batch, Saved& saved) const {
  Tensor gradient = feed_forward_->finish_backward(batch, saved.feed_forward);
  if (gradient.size(0) == 0) return gradient;

  const NormKernel& norm = *kernels_.norm;
  gradient =
      norm.backward(gradient, saved.feed_forward_input, feed_forward_norm_, eps_, d_residual);
  gradient = attention_->backward(gradient, saved.attention_input.output, batch, saved.attention);
  return norm.backward(gradient, saved.attention_input, attention_norm_, eps_, d_residual);
}

ResidualStream Block::decode(const ResidualStream& input, int64_t position,
                             std::vector<Tensor>& cache) const {
  NormOutput normed = kernels_.norm->forward(input, attention_norm_.value, eps_);
  const Tensor attended = attention_->decode(normed.output, position, cache);
  normed = kernels_.norm->forward({normed.residual, attended, {.gain = multiplier_}},
                                  feed_forward_norm_.value, eps_);
  FeedForwardLayer::Saved unused;
  return {
      normed.residual, feed_forward_->forward(normed.output, {}, unused), {.gain = multiplier_}};
}

}  // namespace conclave
