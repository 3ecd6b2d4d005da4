#pragma once

#include "core/kernels/kernels.h"
#include "core/model/batch.h"
#include "core/model/layers/dispatcher.h"
#include "core/model/layers/load_control.h"

namespace conclave {

ExpertWeights expert_weights(const MoeConfig& moe, const Parameters& parameters, int64_t layer);

// Router, dispatch, experts, combine. With an input of no rows it only serves other processes'
// tokens, and still takes part in every exchange.
//
// `route` chooses the experts. Then each direction has three parts: `send` starts the dispatch,
// `serve` runs the experts and starts the combine, and `receive` takes its result. Between them the
// caller can do other work. Shared experts run at the end of `send`, while the tokens travel.
class MoeLayer {
 public:
  MoeLayer(const MoeConfig& moe, const Parameters& parameters, int64_t layer,
           const Kernels& kernels, SharedDispatcher dispatcher);

  struct Saved {
    Tensor input;
    Tensor logits;
    Routing routing;
    Tensor kept;          // with a capacity: the routing's experts, or -1
    ExpertOutput shared;  // the shared experts' result, and later their input's gradient
    std::unique_ptr<DispatchHandle> route;
    ExpertBatch batch;
    std::vector<Tensor> saved;
    // Under way, outwards or back: rows and gates, or their gradients; the output's gradient.
    PendingTensor rows;
    PendingTensor gates;
    PendingTensor d_output;
  };

  void route(const Tensor& x, const Pass& pass, Saved& tape) const;
  void send(Saved& tape) const;
  void serve(Saved& tape) const;
  [[nodiscard]] Tensor receive(Saved& tape) const;

  // These follow `receive`, or follow `send` to compute the experts' forward pass again.
  void send_backward(const Tensor& d_y, Saved& tape) const;
  void serve_backward(Saved& tape) const;
  [[nodiscard]] Tensor receive_backward(const Pass& pass, Saved& tape) const;

  // All the parts.
  [[nodiscard]] Tensor forward(const Tensor& x, const Pass& pass, Saved& tape) const;
  [[nodiscard]] Tensor backward(const Tensor& d_y, const Pass& pass, Saved& tape) const;

 private:
  [[nodiscard]] RouterSpec router_spec(const Pass& pass) const;
  Tensor run_experts(Saved& tape) const;
  [[nodiscard]] bool uses_shared(const Saved& tape) const;

  MoeConfig config_;
  int64_t layer_;
  const Kernels& kernels_;
  SharedDispatcher dispatcher_;
  Weight router_;
  RouterState state_;
  ExpertWeights experts_;
  ExpertWeights shared_;  // all of them, as one wide expert
};

}  // namespace conclave
