#include "core/model/layers/moe_spec.h"

namespace conclave {

void MoeSpec::declare(const Declarer& add) const {
  std::vector<ParameterPart> router_parts{{"scores", num_experts}};
  if (use_noisy_top_k) router_parts.push_back({"noise", num_experts, /*is_training_only=*/true});
  ParameterInfo& router =
      add.matrix("router", {router_width(), width}, router_parts, ParameterKind::router);
  router.random_count = num_experts * width;  // the noise rows start at zero

  if (selection_bias) add.vector("selection_bias", num_experts, 0).is_learned = false;
  if (keeps_load_shares()) {
    const float even = 1.0F / static_cast<float>(num_experts);
    add.vector("load_shares", num_experts, even, {{"", num_experts, /*is_training_only=*/true}})
        .is_learned = false;
  }

  const auto up_parts = [&](int64_t rows) -> std::vector<ParameterPart> {
    if (activation == Activation::swiglu) return {{"gate", rows}, {"up", rows}};
    return {{"up", rows}};
  };
  if (shared_experts > 0) {
    add.matrix("shared.up", {shared_experts * up_width(), width},
               up_parts(shared_experts * expert_dim));
    add.matrix("shared.down", {width, shared_experts * expert_dim});
  }
  add.matrix("experts.up", {num_experts, up_width(), width}, up_parts(expert_dim),
             ParameterKind::expert);
  add.matrix("experts.down", {num_experts, width, expert_dim}, {}, ParameterKind::expert);
}

LayerCost MoeSpec::cost_per_token(bool on_gpu) const {
  const int64_t expert_size = (up_width() + expert_dim) * width;
  return {.flops = {.router = flops_per_weight * router_width() * width,
                    .routed_experts = flops_per_weight * expert_size * top_k,
                    .shared_experts = flops_per_weight * expert_size * shared_experts},
          .unused_parameters = expert_size * (num_experts - top_k),
          .saved = shared_experts * up_width(),
          .saved_fp32 = router_width() + 2 * num_experts,  // logits, scores and probabilities
          .saved_by_experts = top_k * up_width(),
          .expert_workspace = top_k * (on_gpu ? width + expert_dim : width),
          .gathered_copies = on_gpu ? top_k * 2 * width : 0};
}

}  // namespace conclave
