// The router as a differentiable expression. docs/model.md has the same formulas in words.

#include <ATen/TensorOperators.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/softplus.h>
#include <ATen/ops/stack.h>

#include <numbers>

#include "core/kernels/reference/formulas.h"

namespace conclave::reference {
namespace {

// Both are [N, E].
Tensor affinities_of(const Tensor& scores, const RouterConfig& config) {
  if (config.scoring == Scoring::sigmoid) return scores.sigmoid();
  return scores.softmax(1);
}

Tensor squared_variation(const Tensor& values) {
  const Tensor mean = values.mean();
  return (values - mean).square().mean() / (mean.square() + variation_eps);
}

Tensor by_expert(const float* values, const Tensor& scores) {
  return at::from_blob(const_cast<float*>(values), {scores.size(1)}, scores.options());
}

// Sorts the last dimension, and returns values and indices. Ties go to the lower index.
std::tuple<Tensor, Tensor> best_first(const Tensor& values) {
  return values.sort(std::optional<bool>(true), -1, true);
}

// The keys that experts are ranked by under a bias or groups: affinity plus bias, or -infinity
// outside the token's best groups.
Tensor steer(const Tensor& affinities, const RouterSpec& spec) {
  Tensor keys = affinities.detach();
  if (spec.bias) keys = keys + by_expert(spec.bias, keys);
  keys = keys.view({keys.size(0), spec.num_groups, -1});
  const Tensor group_score = std::get<0>(best_first(keys)).slice(2, 0, 2).sum(2);
  const Tensor losers = std::get<1>(best_first(group_score)).slice(1, spec.top_groups);
  return (keys +
          group_score.new_zeros(group_score.sizes()).scatter(1, losers, -INFINITY).unsqueeze(2))
      .flatten(1);
}

}  // namespace

Routing route(const Tensor& logits, const RouterSpec& spec) {
  const int64_t k = spec.top_k;
  const Tensor clean = logits.narrow(1, 0, spec.num_experts);
  Tensor scores = clean;
  Tensor noise_scale;
  if (spec.use_noisy_top_k && spec.noise.step_key) {
    noise_scale =
        at::softplus(logits.narrow(1, spec.num_experts, spec.num_experts)) + min_noise_scale;
    scores = clean + noise_scale * random_like(clean, spec.noise, [](uint64_t key, uint64_t at) {
                       return random_normal(key, at);
                     });
  }
  const Tensor affinities = affinities_of(scores, spec);
  const auto [ranked, order] = best_first(spec.is_steered() ? steer(affinities, spec) : scores);
  const Tensor winners = order.narrow(1, 0, k);
  const Tensor probabilities = affinities / affinities.sum(1, true);
  Tensor gates = affinities.gather(1, winners);
  if (spec.normalize_top_k) gates = gates / (gates.sum(1, true) + least_gate_sum);
  const Tensor won = scores.new_zeros(scores.sizes()).scatter(1, winners, 1);
  const Tensor counts = won.sum(0);

  Tensor balance = scores.new_zeros({});
  if (spec.balance_loss == BalanceLoss::switch_loss) {
    const Tensor shares =
        spec.load_shares ? by_expert(spec.load_shares, scores) : counts / (scores.size(0) * k);
    balance = (shares * probabilities.mean(0)).sum() * spec.num_experts;
  } else if (spec.balance_loss == BalanceLoss::importance_load) {
    Tensor load = counts;
    if (noise_scale.defined() && k < spec.num_experts) {
      const Tensor threshold = ranked.narrow(1, k, 1).where(won > 0, ranked.narrow(1, k - 1, 1));
      load = (((clean - threshold) / noise_scale / std::numbers::sqrt2).erf() * 0.5 + 0.5).sum(0);
    }
    const Tensor importance = scores.new_zeros(scores.sizes()).scatter(1, winners, gates).sum(0);
    balance = squared_variation(importance) + squared_variation(load);
  }
  return {
      .experts = winners.to(at::kInt).contiguous(),
      .gates = gates,
      .counts = counts.to(at::kLong),
      .losses = at::stack({balance, clean.logsumexp(1).square().mean(),
                           -probabilities.detach().xlogy(probabilities.detach()).sum(1).mean()})};
}

}  // namespace conclave::reference
