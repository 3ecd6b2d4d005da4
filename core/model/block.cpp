#include "core/model/block.h"

#include "core/model/layers/dense_layer.h"
#include "core/model/layers/moe_layer.h"

namespace conclave {
namespace {

std::unique_ptr<const FeedForwardLayer> make_layer(const MlpSpec& spec, int64_t layer,
                                                   const LayerContext& context) {
  return std::make_unique<DenseLayer>(spec, BlockNames(layer).dense, context);
}

std::unique_ptr<const FeedForwardLayer> make_layer(const MoeSpec& spec, int64_t layer,
                                                   const LayerContext& context) {
  return std::make_unique<MoeLayer>(spec, layer, BlockNames(layer).feed_forward, context);
}

std::unique_ptr<const FeedForwardLayer> make_layer(std::monostate /*spec*/, int64_t /*layer*/,
                                                   const LayerContext& /*context*/) {
  return std::make_unique<NoFeedForward>();
}

// `half` is "attention" or "moe". The norm comes before that layer, or else after it.
RmsNorm norm_of(const ModelSpec& spec, int64_t layer, const LayerContext& context,
                const std::string& half, bool is_after) {
  const BlockSpec& block = spec.blocks[layer];
  const bool has_layer = half == "moe" ? block.has_feed_forward() : block.mixer.has_value();
  return {context, BlockNames(layer).block + half + (is_after ? "_output_norm" : "_norm"),
          spec.model.norm_eps, has_layer && (!is_after || spec.model.post_norms)};
}

}  // namespace

Block::Block(const ModelSpec& spec, int64_t layer, const LayerContext& context)
    : layer_(layer),
      dropout_(spec.model.dropout),
      multiplier_(static_cast<float>(spec.model.residual_multiplier)),
      mixer_norm_(norm_of(spec, layer, context, "attention", false)),
      mixer_output_norm_(norm_of(spec, layer, context, "attention", true)),
      feed_forward_norm_(norm_of(spec, layer, context, "moe", false)),
      feed_forward_output_norm_(norm_of(spec, layer, context, "moe", true)),
      scalar_(
          context.parameters.at_if(spec.model.layer_scalars, BlockNames(layer).block + "scalar")),
      feed_forward_(std::visit([&](const auto& kind) { return make_layer(kind, layer, context); },
                               spec.blocks[layer].feed_forward)) {
  if (const std::optional<MixerSpec>& mixer = spec.blocks[layer].mixer) {
    LayerContext own = context;
    own.ordinal = std::ranges::count(std::span(spec.blocks).first(layer), mixer, &BlockSpec::mixer);
    mixer_ = std::visit(
        [&](const auto& kind) { return kind.make_layer(BlockNames(layer).mixer, own); }, *mixer);
    if (context.context_shares > 1 && !mixer_->takes_shares())
      reject("parallel.context cannot be used with the mixer of layer ", layer);
  }
}

void Block::Saved::drop_recomputable() {
  Saved kept{.feed_forward_output = feed_forward_output};
  kept.feed_forward.routed_sum = feed_forward.routed_sum;
  *this = std::move(kept);
}

// The norms do the residual additions. A ResidualStream holds x and the last layer's result apart,
// and the next norm adds them: its `residual` is the sum, and its `output` the normalised sum.
ResidualStream Block::mix(const ResidualStream& input, const Batch& batch, Saved& saved) const {
  saved.mixer_input = mixer_norm_.forward(input);
  const Tensor& x = saved.mixer_input.output;
  std::vector<MixerRun> runs;
  runs.reserve(batch.continued.size());
  for (const auto& [sequence, tokens] : batch.continued)
    runs.push_back({sequence->mixers[layer_].get(), sequence->length, std::ssize(tokens)});
  Tensor y = runs.empty() ? mixer_->forward(x, batch, saved.mixer) : mixer_->extend(x, batch, runs);
  if (mixer_output_norm_.exists()) y = mixer_output_norm_.of(saved.mixer_output = y);
  return {saved.mixer_input.residual, y,
          batch.dropout(dropout_, multiplier_, layer_, Batch::Use::attention_dropout)};
}

void Block::start(const ResidualStream& input, const Batch& batch, Saved& saved) const {
  if (input.branch.size(0) == 0) {
    if (mixer_ && batch.share) std::ignore = mixer_->forward(input.branch, batch, saved.mixer);
    return feed_forward_->start(input.branch, batch, saved.feed_forward);
  }
  const ResidualStream mixed = mixer_ ? mix(input, batch, saved) : input;
  if (!feed_forward_norm_.exists()) {  // the mixer's result is then the block's
    saved.feed_forward_input = {mixed.residual};
    return feed_forward_->start(mixed.branch, batch, saved.feed_forward);
  }
  saved.feed_forward_input = feed_forward_norm_.forward(mixed);
  feed_forward_->read_stream(mixed, saved.feed_forward);
  feed_forward_->start(saved.feed_forward_input.output, batch, saved.feed_forward);
}

ResidualStream Block::finish(const Batch& batch, Saved& saved) const {
  ResidualStream output{saved.feed_forward_input.residual,
                        feed_forward_->finish(saved.feed_forward),
                        batch.dropout(dropout_, multiplier_, layer_, Batch::Use::moe_dropout)};
  if (output.branch.size(0) == 0) return output;
  if (feed_forward_output_norm_.exists())
    output.branch = feed_forward_output_norm_.of(saved.feed_forward_output = output.branch);
  if (scalar_.defined()) {
    output.residual = output.residual.mul(scalar_.value[0]);
    output.branch.mul_(scalar_.value[0]);
  }
  return output;
}

void Block::start_backward(Tensor d_branch, const Tensor& d_residual, Saved& saved,
                           DeferredProducts* later) const {
  if (d_branch.size(0) > 0 && scalar_.defined()) {
    d_residual.mul_(scalar_.value[0]);
    d_branch.mul_(scalar_.value[0]);
  }
  if (d_branch.size(0) > 0 && feed_forward_output_norm_.exists())
    d_branch = feed_forward_output_norm_.gradient_of(saved.feed_forward_output, d_branch);
  feed_forward_->start_backward(d_branch, saved.feed_forward, later);
}

Tensor Block::finish_backward(const Tensor& d_residual, const Batch& batch, Saved& saved,
                              DeferredProducts* later) const {
  Tensor gradient = feed_forward_->finish_backward(batch, saved.feed_forward);
  if (gradient.size(0) == 0) {
    const bool serves = mixer_ && batch.share;
    return serves ? mixer_->backward(gradient, gradient, batch, saved.mixer, later) : gradient;
  }

  if (feed_forward_norm_.exists()) {
    feed_forward_->add_stream_gradient(saved.feed_forward_input, saved.feed_forward, d_residual);
    gradient = feed_forward_norm_.backward(gradient, saved.feed_forward_input, d_residual);
  }
  if (!mixer_) return gradient;
  if (mixer_output_norm_.exists())
    gradient = mixer_output_norm_.gradient_of(saved.mixer_output, gradient);
  gradient = mixer_->backward(gradient, saved.mixer_input.output, batch, saved.mixer, later);
  return mixer_norm_.backward(gradient, saved.mixer_input, d_residual);
}

}  // namespace conclave
