#pragma once

#include "core/model/layers/layer.h"

namespace conclave {

// The layer of a block that takes each token by itself: a MoeLayer or a DenseLayer, or a
// NoFeedForward in a block that has only a mixer.
//
// Each pass is cut wherever tokens are exchanged between ranks, so that the caller can compute
// something else meanwhile. A layer with no exchange keeps the empty defaults.
class FeedForwardLayer {
 public:
  virtual ~FeedForwardLayer() = default;

  // One micro-batch's state in the layer, from `start` to `finish_backward`.
  struct Saved {
    Tensor input;
    // The output of a dense layer or of shared experts, and later the gradient of their input.
    ExpertOutput shared;

    // The rest is for an MoE layer.
    Tensor router_input;  // these two are defined if they have norms of their own, and
    Tensor shared_input;  // the backward pass replaces them by their gradients
    Tensor logits;
    Routing routing;
    Tensor kept;          // with a capacity: `routing.experts`, with -1 for each dropped choice
    Tensor shared_gates;  // [N, 1] fp32, if the shared experts have a gate
    std::unique_ptr<DispatchHandle> handle;
    Arrivals received;                              // the tokens that this rank's experts ran on
    std::array<std::vector<Tensor>, 2> of_experts;  // as HeldExperts::Saved
    Tensor routed_sum;  // if the backward pass needs it. Recomputation does not make it again
    // The four exchanges, while each is in flight.
    PendingBatch dispatched;
    PendingTensor output;
    PendingTensor d_output;
    PendingGradients gradients;
  };

  // A layer with norms of its own reads the residual stream before `start`. After
  // `finish_backward` it adds their gradient to the stream's.
  virtual void read_stream(const ResidualStream& /*stream*/, Saved& /*saved*/) const {}
  virtual void add_stream_gradient(const NormOutput& /*normed*/, const Saved& /*saved*/,
                                   const Tensor& /*d_residual*/) const {}

  // The forward pass. An MoE layer routes in `start`, starts the dispatch in `dispatch`, waits for
  // it and starts the combine in `run_experts`, and waits for that in `finish`.
  virtual void start(const Tensor& x, const Batch& batch, Saved& saved) const = 0;
  virtual void dispatch(Saved& /*saved*/) const {}
  virtual void run_experts(Saved& /*saved*/) const {}
  [[nodiscard]] virtual Tensor finish(Saved& saved) const = 0;

  // The backward pass follows `finish`. It may also follow `dispatch`, for recomputation: it then
  // runs the rest of the forward pass itself, as far as it needs to.
  virtual void start_backward(const Tensor& d_y, Saved& saved, DeferredProducts* later) const = 0;
  virtual void run_experts_backward(Saved& /*saved*/, DeferredProducts* /*later*/) const {}
  [[nodiscard]] virtual Tensor finish_backward(const Batch& batch, Saved& saved) const = 0;

  // Whether the host has to wait for the device, in a micro-batch of this size.
  [[nodiscard]] virtual HostWait host_wait(int64_t /*tokens*/) const { return HostWait::none; }

  // Each whole pass, with nothing in between its parts.
  [[nodiscard]] Tensor forward(const Tensor& x, const Batch& batch, Saved& saved) const {
    start(x, batch, saved);
    dispatch(saved);
    run_experts(saved);
    return finish(saved);
  }

  [[nodiscard]] Tensor backward(const Tensor& d_y, const Batch& batch, Saved& saved) const {
    start_backward(d_y, saved, nullptr);
    run_experts_backward(saved, nullptr);
    return finish_backward(batch, saved);
  }
};

// It hands its input on.
class NoFeedForward final : public FeedForwardLayer {
 public:
  void start(const Tensor& x, const Batch& /*batch*/, Saved& saved) const override {
    saved.input = x;
  }
  Tensor finish(Saved& saved) const override { return std::exchange(saved.input, {}); }
  void start_backward(const Tensor& d_y, Saved& saved, DeferredProducts* /*later*/) const override {
    saved.input = d_y;
  }
  Tensor finish_backward(const Batch& /*batch*/, Saved& saved) const override {
    return finish(saved);
  }
};

}  // namespace conclave
