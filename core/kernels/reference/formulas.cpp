#include "core/kernels/reference/formulas.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/softplus.h>
#include <ATen/ops/stack.h>

#include <numbers>

namespace conclave::reference {
namespace {

// A tensor shaped like `like` [N, width], of draw(key, counter).
template <class Draw>
Tensor random_like(const Tensor& like, const RandomSite& site, Draw draw) {
  const Tensor step_key =
      at::from_blob(const_cast<int64_t*>(site.step_key), {1}, like.options().dtype(at::kLong));
  const uint64_t key = random_bits(step_key.item<int64_t>(), site.site);
  const Tensor values = at::empty(like.sizes(), at::kFloat);
  auto* out = values.data_ptr<float>();
  const uint64_t first = site.counter(0, like.size(1), 0);
  for (int64_t i = 0; i < values.numel(); ++i) out[i] = draw(key, first + i);
  return values.to(like.device());
}

Tensor squared_variation(const Tensor& values) {
  const Tensor mean = values.mean();
  return (values - mean).square().mean() / (mean.square() + variation_eps);
}

Tensor by_expert(const float* values, const Tensor& scores) {
  return at::from_blob(const_cast<float*>(values), {scores.size(1)}, scores.options());
}

// Along the last dimension: the values, and their indices. Ties go to the lower index.
std::tuple<Tensor, Tensor> best_first(const Tensor& values) {
  return values.sort(std::optional<bool>(true), -1, true);
}

// What experts are ranked by, when it is not their scores.
Tensor steer(const Tensor& affinities, const RouterSpec& spec) {
  Tensor keys = affinities.detach();
  if (spec.selection_bias) keys = keys + by_expert(spec.selection_bias, keys);
  keys = keys.view({keys.size(0), spec.groups, -1});
  const Tensor worth = std::get<0>(best_first(keys)).slice(2, 0, 2).sum(2);
  const Tensor losers = std::get<1>(best_first(worth)).slice(1, spec.top_groups);
  return (keys + worth.new_zeros(worth.sizes()).scatter(1, losers, -INFINITY).unsqueeze(2))
      .flatten(1);
}

Tensor activate(const Tensor& hidden, Activation activation) {
  if (activation == Activation::gelu) return at::gelu(hidden);
  if (activation == Activation::relu) return hidden.relu();
  const auto halves = hidden.chunk(2, -1);
  return at::silu(halves[0]) * halves[1];
}

}  // namespace

Tensor project(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const Tensor product = x.to(weight.dtype()).matmul(weight.t());
  return bias.defined() ? (product + bias).to(weight.dtype()) : product;
}

Tensor rms_norm(const Tensor& x, const Tensor& gamma, float eps) {
  const Tensor wide = x.to(at::kFloat);
  return wide * (wide.square().mean(-1, true) + eps).rsqrt() * gamma;
}

Tensor drop(const Tensor& x, const Dropout& dropout) {
  if (dropout.probability == 0) return x;
  return x * random_like(x, dropout.random, [&](uint64_t key, uint64_t counter) {
           return dropout_factor(key, counter, dropout.probability);
         });
}

Heads split_heads(const Tensor& qkv, const AttentionSpec& spec) {
  const auto parts = qkv.view({-1, spec.length, spec.heads + 2 * spec.kv_heads, spec.head_dim})
                         .transpose(1, 2)
                         .split_with_sizes({spec.heads, spec.kv_heads, spec.kv_heads}, 1);
  const auto prepare = [&](const Tensor& part, const Weight& norm) {
    Tensor x = norm.defined() ? rms_norm(part, norm.value, spec.eps) : part;
    if (spec.rope.defined()) {
      const auto turn = spec.rope.narrow(0, 0, spec.length).chunk(2, -1);  // cosine, sine
      const auto half = x.chunk(2, -1);
      x = at::cat({half[0] * turn[0] - half[1] * turn[1], half[1] * turn[0] + half[0] * turn[1]},
                  -1);
    }
    return x.to(qkv.dtype());
  };
  return {prepare(parts[0], spec.query_norm), prepare(parts[1], spec.key_norm), parts[2]};
}

Tensor attend(const Heads& heads) {
  const Tensor& queries = heads.queries;
  const auto shared = [&](const Tensor& x) {
    return x.to(at::kFloat).repeat_interleave(queries.size(1) / x.size(1), 1);
  };
  const Tensor scores = queries.to(at::kFloat).matmul(shared(heads.keys).transpose(2, 3)) /
                        std::sqrt(static_cast<double>(queries.size(3)));
  const int64_t asked = scores.size(2);
  const int64_t known = scores.size(3);
  const Tensor future = scores.new_ones({asked, known}).triu(known - asked + 1).to(at::kBool);
  const Tensor mixed =
      scores.masked_fill(future, -INFINITY).softmax(-1).matmul(shared(heads.values));
  return mixed.transpose(1, 2).flatten(2).flatten(0, 1).to(queries.dtype()).contiguous();
}

Routing route(const Tensor& logits, const RouterSpec& spec) {
  const int64_t k = spec.top_k;
  const Tensor clean = logits.narrow(1, 0, spec.experts);
  Tensor scores = clean;
  Tensor noise_scale;
  if (spec.has_noise_logits && spec.noise.step_key) {
    noise_scale = at::softplus(logits.narrow(1, spec.experts, spec.experts)) + min_noise_scale;
    scores = clean + noise_scale * random_like(clean, spec.noise, [](uint64_t key, uint64_t at) {
                       return random_normal(key, at);
                     });
  }
  const Tensor affinities = spec.scoring == Scoring::sigmoid ? scores.sigmoid() : scores.softmax(1);
  const auto [ranked, order] = best_first(spec.is_steered() ? steer(affinities, spec) : scores);
  const Tensor winners = order.narrow(1, 0, k);
  const Tensor probabilities = affinities / affinities.sum(1, true);
  Tensor gates = affinities.gather(1, winners);
  if (spec.normalize) gates = gates / (gates.sum(1, true) + least_gate_sum);
  const Tensor won = scores.new_zeros(scores.sizes()).scatter(1, winners, 1);
  const Tensor counts = won.sum(0);

  Tensor balance = scores.new_zeros({});
  if (spec.balance_loss == BalanceLoss::switch_loss) {
    const Tensor shares =
        spec.load_shares ? by_expert(spec.load_shares, scores) : counts / (scores.size(0) * k);
    balance = (shares * probabilities.mean(0)).sum() * spec.experts;
  } else if (spec.balance_loss == BalanceLoss::importance_load) {
    Tensor load = counts;
    if (noise_scale.defined() && k < spec.experts) {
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

Tensor apply_experts(const ExpertBatch& batch, const ExpertWeights& weights) {
  const auto ups = weights.up.value.unbind();
  const auto downs = weights.down.value.unbind();
  Tensor sum = batch.gates.new_zeros(batch.rows.sizes());
  for (int64_t expert = 0; expert < std::ssize(ups); ++expert) {
    const Tensor places = (batch.experts == expert).nonzero();  // [n, 2]: row, choice
    const Tensor rows = places.select(1, 0);
    const Tensor gates = batch.gates.index_select(0, rows).gather(1, places.narrow(1, 1, 1));
    const Tensor hidden = project(batch.rows.index_select(0, rows), ups[expert], {});
    const Tensor output = project(activate(hidden, weights.activation), downs[expert], {});
    sum = sum.index_add(0, rows, output * gates);
  }
  return sum.to(batch.rows.dtype());
}

Tensor cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& targets) {
  const Tensor log_probabilities = project(x, weight, {}).to(at::kFloat).log_softmax(1);
  return -log_probabilities.gather(1, targets.to(at::kLong).view({-1, 1})).squeeze(1);
}

}  // namespace conclave::reference
