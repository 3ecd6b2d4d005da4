#include "core/model/layers/load_control.h"

#include <ATen/ops/arange.h>

namespace conclave {

RouterState::RouterState(const MoeSpec& spec, const std::string& prefix,
                         const Parameters& parameters)
    : selection_bias(parameters.at_if(spec.selection_bias, prefix + "selection_bias")),
      load_shares(parameters.at_if(spec.keeps_load_shares(), prefix + "load_shares")),
      bias_rate(spec.bias_rate),
      is_frozen(parameters.info(prefix + "router").is_frozen) {}

void RouterState::update(const Tensor& counts, const Tensor& applies) const {
  const Tensor loads = counts.to(at::kDouble);
  const Tensor total = loads.sum();
  if (selection_bias.defined()) {
    const Tensor direction = total.sub(loads, loads.numel()).sign().mul(applies);
    selection_bias.value.add_(direction.to(at::kFloat), bias_rate);
  }
  if (load_shares.defined()) {
    load_shares.value.copy_(loads.div(total).where(applies, load_shares.value));
  }
}

Choices drop_past_capacity(const Routing& routing, double capacity_factor, int64_t all_tokens) {
  const Tensor choices = routing.experts.flatten();
  const auto capacity = static_cast<int64_t>(
      std::ceil(capacity_factor * static_cast<double>(all_tokens * routing.experts.size(1)) /
                static_cast<double>(routing.counts.numel())));
  const Tensor counts =
      routing.counts_before.defined()
          ? routing.counts_before.neg().add_(capacity).clamp_min_(0).minimum(routing.counts)
          : routing.counts.clamp_max(capacity);
  const auto [sorted, order] = choices.sort(/*stable=*/std::optional(true), 0, false);
  const Tensor ends = routing.counts.cumsum(0).sub(routing.counts).add_(counts);
  const Tensor is_late =
      at::arange(order.numel(), order.options()).ge(ends.index_select(0, sorted));
  return {choices.scatter(0, order, sorted.masked_fill(is_late, -1)).view_as(routing.experts),
          routing.gates, counts, /*has_drops=*/true};
}

}  // namespace conclave
