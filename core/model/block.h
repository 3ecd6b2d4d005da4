#pragma once

#include "core/model/layers/feed_forward.h"
#include "core/model/layers/mixer.h"
#include "core/model/layers/rms_norm.h"
#include "core/model/spec.h"

namespace conclave {

// x += mixer(norm(x)); x += feed_forward(norm(x)).
// It may lack either line, have a norm after each layer too, and end by multiplying x by a scalar.
// A batch of no tokens skips all but what other ranks may need: the feed-forward layer, and the
// mixer if it is a share.
class Block {
 public:
  Block(const ModelSpec& spec, int64_t layer, const LayerContext& context);

  // What one micro-batch's forward pass keeps for its backward pass.
  struct Saved {
    NormOutput mixer_input;
    std::vector<Tensor> mixer;
    NormOutput feed_forward_input;
    FeedForwardLayer::Saved feed_forward;
    Tensor mixer_output;  // these two are for the norms that follow the layers
    Tensor feed_forward_output;

    // Drops all that `start` and `dispatch` make. What `finish` has saved would take the experts
    // and an exchange to make again, so it stays.
    void drop_recomputable();
  };

  // The forward pass is `start`, the feed-forward layer's `dispatch` and `run_experts`, and
  // `finish`. `start` runs the mixer, both norms and the feed-forward layer's own `start`.
  void start(const ResidualStream& input, const Batch& batch, Saved& saved) const;
  [[nodiscard]] ResidualStream finish(const Batch& batch, Saved& saved) const;

  // The backward pass is `start_backward`, with the gradients of the output stream, then the
  // feed-forward layer's `run_experts_backward`, and then `finish_backward`. They update
  // `d_residual`, and the last returns the gradient of the input's branch.
  void start_backward(Tensor d_branch, const Tensor& d_residual, Saved& saved,
                      DeferredProducts* later) const;
  [[nodiscard]] Tensor finish_backward(const Tensor& d_residual, const Batch& batch, Saved& saved,
                                       DeferredProducts* later) const;

  // Null if it has none.
  [[nodiscard]] const Mixer* mixer() const { return mixer_.get(); }
  [[nodiscard]] const FeedForwardLayer& feed_forward() const { return *feed_forward_; }

 private:
  [[nodiscard]] ResidualStream mix(const ResidualStream& input, const Batch& batch,
                                   Saved& saved) const;

  int64_t layer_;
  double dropout_;
  float multiplier_;  // on both branches
  RmsNorm mixer_norm_;
  RmsNorm mixer_output_norm_;
  RmsNorm feed_forward_norm_;
  RmsNorm feed_forward_output_norm_;
  const Weight& scalar_;
  std::unique_ptr<const Mixer> mixer_;
  std::unique_ptr<const FeedForwardLayer> feed_forward_;
};

}  // namespace conclave
