#pragma once

#include "core/model/layers/load_control.h"
#include "core/model/layers/mlp.h"

namespace conclave {

// Router, dispatch, experts, combine. A rank whose input has no rows still takes part in every
// exchange, and runs its experts on the other ranks' tokens. Shared experts run at the end of
// `dispatch` and of `start_backward`, while the all-to-all is in flight.
class MoeLayer final : public FeedForwardLayer {
 public:
  // `prefix` begins the names of its parameters.
  MoeLayer(const MoeSpec& spec, int64_t layer, const std::string& prefix,
           const LayerContext& context);

  void start(const Tensor& x, const Batch& batch, Saved& saved) const override;
  void dispatch(Saved& saved) const override;
  void run_experts(Saved& saved) const override;
  [[nodiscard]] Tensor finish(Saved& saved) const override;

  void start_backward(const Tensor& d_y, Saved& saved) const override;
  void run_experts_backward(Saved& saved) const override;
  [[nodiscard]] Tensor finish_backward(const Batch& batch, Saved& saved) const override;

  [[nodiscard]] HostWait host_wait(int64_t tokens) const override;

  [[nodiscard]] const RouterState& router_state() const { return state_; }

 private:
  [[nodiscard]] RouterSpec router_spec(const Batch& batch) const;
  // Applies `routing_scale` to the gates, or to their gradient.
  [[nodiscard]] Tensor scaled(const Tensor& gates) const;
  [[nodiscard]] bool runs_shared_experts(const Saved& saved) const;
  Tensor apply_experts(Saved& saved, bool wants_output) const;

  MoeSpec spec_;
  int64_t layer_;
  const Kernels& kernels_;
  const SharedDispatcher& dispatcher_;
  const Weight& router_;
  const Weight& router_bias_;
  RouterState state_;
  MlpWeights experts_;
  std::optional<MlpWeights> shared_;
  const Weight& shared_gate_;
};

}  // namespace conclave
