#include "core/kernels/reference/formulas.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>

namespace conclave::reference {
namespace {

Tensor activate(const Tensor& hidden, Activation activation) {
  if (activation == Activation::gelu) return at::gelu(hidden);
  if (activation == Activation::relu) return hidden.relu();
  const auto halves = hidden.chunk(2, -1);
  return at::silu(halves[0]) * halves[1];
}

}  // namespace

Tensor random_like(const Tensor& like, const RandomSite& site,
                   const std::function<float(uint64_t key, uint64_t counter)>& draw) {
  const Tensor step_key =
      at::from_blob(const_cast<int64_t*>(site.step_key), {1}, like.options().dtype(at::kLong));
  const uint64_t key = random_bits(step_key.item<int64_t>(), site.site);
  const Tensor values = at::empty(like.sizes(), at::kFloat);
  auto* out = values.data_ptr<float>();
  const uint64_t first = site.counter(0, like.size(1), 0);
  for (int64_t i = 0; i < values.numel(); ++i) out[i] = draw(key, first + i);
  return values.to(like.device());
}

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
