#pragma once

#include "core/model/layers/feed_forward.h"
#include "core/model/layers/held_experts.h"
#include "core/model/layers/load_control.h"
#include "core/model/layers/mlp.h"
#include "core/model/layers/projection.h"
#include "core/model/layers/rms_norm.h"

namespace conclave {

// The forward pass, with the method that each line is in:
//
//   experts, gates = router(x)                          start
//   rows = all_to_all(x)                                dispatch, which also runs shared(x)
//   results = this_ranks_experts(rows)                  run_experts, which starts the way back
//   y = all_to_all(results).sum_by_token() + shared(x)  finish
//
// With moe.latent_dim the rows are narrowed before the first exchange, and widened after the last.
// The exchanges are the Dispatcher's, and the products are the ExpertsKernel's. A rank whose input
// has no rows still takes part in every exchange, and runs its experts on the other ranks' tokens.
class MoeLayer final : public FeedForwardLayer {
 public:
  // `prefix` begins the names of its parameters.
  MoeLayer(const MoeSpec& spec, int64_t layer, const std::string& prefix,
           const LayerContext& context);

  void read_stream(const ResidualStream& stream, Saved& saved) const override;
  void add_stream_gradient(const NormOutput& normed, const Saved& saved,
                           const Tensor& d_residual) const override;

  void start(const Tensor& x, const Batch& batch, Saved& saved) const override;
  void dispatch(Saved& saved) const override;
  void run_experts(Saved& saved) const override;
  [[nodiscard]] Tensor finish(Saved& saved) const override;

  void start_backward(const Tensor& d_y, Saved& saved, DeferredProducts* later) const override;
  void run_experts_backward(Saved& saved, DeferredProducts* later) const override;
  [[nodiscard]] Tensor finish_backward(const Batch& batch, Saved& saved) const override;

  [[nodiscard]] HostWait host_wait(int64_t tokens) const override;

  [[nodiscard]] const RouterState& router_state() const { return state_; }

 private:
  // Fills in the logits and the routing.
  void route(const Tensor& x, const Batch& batch, Saved& saved) const;
  [[nodiscard]] RouterSpec router_spec(const Batch& batch) const;
  [[nodiscard]] double logits_divisor() const;
  // Applies `routing_scale` and the experts' own scales to the gates, or to their gradient.
  [[nodiscard]] Tensor scaled(const Tensor& gates, const Tensor& experts) const;
  // From the sum of the routed experts' outputs to their term in the layer's output, and back.
  [[nodiscard]] Tensor routed_term(const Tensor& sum) const;
  [[nodiscard]] Tensor routed_term_backward(const Tensor& d_y, const Saved& saved,
                                            DeferredProducts* later) const;
  void router_backward(const Tensor& d_gates, const Batch& batch, Saved& saved, Tensor& d_x) const;
  [[nodiscard]] bool runs_shared_experts(const Saved& saved) const;
  Tensor receive_and_compute(Saved& saved, bool wants_output) const;

  MoeSpec spec_;
  int64_t layer_;
  const Kernels& kernels_;
  const SharedDispatcher& dispatcher_;
  const Weight& router_;
  const Weight& router_bias_;
  RouterState state_;
  HeldExperts experts_;
  std::optional<MlpWeights> shared_;
  const Weight& shared_gate_;
  const Weight& expert_scales_;
  RmsNorm router_norm_;
  RmsNorm shared_norm_;
  RmsNorm shared_output_norm_;
  RmsNorm output_norm_;
  std::optional<Projection> latent_down_;  // both or neither
  std::optional<Projection> latent_up_;
};

}  // namespace conclave
