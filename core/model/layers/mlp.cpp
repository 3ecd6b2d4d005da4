#include "core/model/layers/mlp.h"

namespace conclave {

MlpWeights::MlpWeights(const MlpSpec& spec, const std::string& prefix, const Parameters& parameters)
    : activation_(spec.activation),
      up_(parameters.at(prefix + "up")),
      down_(parameters.at(prefix + "down")),
      up_bias_(parameters.at_if(spec.has_bias, prefix + "up_bias")),
      down_bias_(parameters.at_if(spec.has_bias, prefix + "down_bias")) {}

ExpertWeights MlpWeights::as_experts() const {
  const auto stack = [&](const Tensor& x) {
    return x.defined() && up_.value.dim() == 2 ? x.unsqueeze(0) : x;
  };
  const auto stacked = [&](const Weight& weight) {
    return Weight{stack(weight.value), stack(weight.grad)};
  };
  return {stacked(up_), stacked(down_), activation_, stacked(up_bias_), stacked(down_bias_)};
}

ExpertBatch all_to_one_expert(const Tensor& x, const Tensor& gates) {
  return {x, allocate(x, {x.size(0), 1}, at::kInt).zero_(),
          gates.defined() ? gates : allocate(x, {x.size(0), 1}, at::kFloat).fill_(1), x.size(0)};
}

}  // namespace conclave
