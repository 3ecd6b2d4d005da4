#include "core/model/layers/mlp.h"

namespace conclave {

MlpWeights::MlpWeights(const MlpSpec& spec, const std::string& prefix, const LayerContext& context)
    : activation_(spec.activation),
      up_(context.parameters.at(prefix + "up")),
      down_(context.parameters.at(prefix + "down")),
      up_bias_(context.parameters.at_if(spec.has_bias, prefix + "up_bias")),
      down_bias_(context.parameters.at_if(spec.has_bias, prefix + "down_bias")),
      up_adapter_(context, prefix + "up", LoraTarget::experts),
      down_adapter_(context, prefix + "down", LoraTarget::experts) {}

ExpertWeights MlpWeights::as_experts() const {
  const auto stack = [&](const Tensor& x) {
    return x.defined() && up_.value.dim() == 2 ? x.unsqueeze(0) : x;
  };
  const auto stacked = [&](const Weight& weight) {
    return Weight{stack(weight.value), stack(weight.grad)};
  };
  const auto adapter = [&](const Adapter& own) {
    return Adapter{stacked(own.a), stacked(own.b), own.scale};
  };
  return {stacked(up_),
          stacked(down_),
          activation_,
          stacked(up_bias_),
          stacked(down_bias_),
          adapter(up_adapter_.get()),
          adapter(down_adapter_.get())};
}

ExpertBatch all_to_one_expert(const Tensor& x, const Tensor& gates) {
  return {x, allocate(x, {x.size(0), 1}, at::kInt).zero_(),
          gates.defined() ? gates : allocate(x, {x.size(0), 1}, at::kFloat).fill_(1), x.size(0)};
}

}  // namespace conclave
