#include "core/model/layers/moe_spec.h"

namespace conclave {

void MoeSpec::declare(const Declarer& add) const {
  std::vector<ParameterPart> router_parts{{"scores", num_experts}};
  if (use_noisy_top_k) router_parts.push_back({"noise", num_experts, /*is_training_only=*/true});
  const auto first = std::ssize(add.catalogue);
  // The noise rows start at zero.
  add.matrix("router", {router_width(), width}, router_parts, ParameterKind::router).initial =
      [scores = num_experts * width](uint64_t key, int64_t index) {
        return index < scores ? small_normal(key, index) : 0;
      };
  if (router_bias) add.vector("router_bias", router_width(), 0, router_parts);
  if (expert_scales) add.vector("expert_scales", num_experts, 1);
  if (router_norm) add.norm("router_norm", width);
  if (selection_bias) add.vector("selection_bias", num_experts, 0).is_learned = false;
  if (keeps_load_shares()) {
    const float even = 1.0F / static_cast<float>(num_experts);
    add.vector("load_shares", num_experts, even, {{"", num_experts, /*is_training_only=*/true}})
        .is_learned = false;
  }
  for (ParameterInfo& info : std::span(add.catalogue).subspan(first)) info.belongs_to_router = true;

  if (shared_experts > 0) shared().declare({add.catalogue, add.prefix + "shared.", add.unit});
  if (shared_gate) add.matrix("shared.gate", {1, width}, {}, ParameterKind::router);
  if (has_shared_norms()) {
    add.norm("shared.norm", width);
    add.norm("shared.output_norm", width);
  }
  const auto project = [&](const std::string& name, int64_t to, int64_t from) {
    add.projection(name, {to, from}).lora_target = LoraTarget::experts;
    if (expert_bias) add.vector(name + "_bias", to, 0);
  };
  if (latent_dim > 0) {
    project("latent_down", latent_dim, width);
    project("latent_up", width, latent_dim);
  }
  if (branch_norms) add.norm("output_norm", width);
  expert().declare({add.catalogue, add.prefix + "experts.", add.unit}, num_experts);
}

LayerCost MoeSpec::cost_per_token(bool on_gpu) const {
  LayerCost cost{
      .flops = {.router = flops_per_weight * (router_width() + (shared_gate ? 1 : 0)) * width,
                .routed_experts = flops_per_weight * expert().matrix_size() * top_k},
      .unused_parameters = expert().size() * (num_experts - top_k),
      // The logits, any noisy scores, and the probabilities.
      .saved_fp32 = router_width() + (use_noisy_top_k ? 2 : 1) * num_experts,
      .saved_by_experts = top_k * expert().up_width(),
      .expert_workspace = top_k * (routed_width() + (on_gpu ? expert_dim : 0)),
      .gathered_copies = on_gpu ? top_k * 2 * routed_width() : 0};
  cost.flops.shared_experts = flops_per_weight * 2 * latent_dim * width;
  cost.never_dropped = saves_routed_sum() ? routed_width() : 0;
  cost.saved = cost.never_dropped + latent_dim +
               ((router_norm ? 1 : 0) + (has_shared_norms() ? 2 : 0)) * width;
  return cost += shared().cost_per_token(on_gpu);
}

}  // namespace conclave
