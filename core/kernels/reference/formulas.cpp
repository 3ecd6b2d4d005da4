#include "core/kernels/reference/formulas.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>

#include "core/elements/elements.h"

namespace conclave::reference {
namespace {

Tensor activate(const Tensor& hidden, Activation activation) {
  if (activation == Activation::gelu) return at::gelu(hidden);
  if (activation == Activation::relu) return hidden.relu();
  if (activation == Activation::relu_squared) return hidden.relu().square();
  const auto halves = hidden.chunk(2, -1);
  if (activation == Activation::geglu) return at::gelu(halves[0], "tanh") * halves[1];
  if (activation == Activation::swiglu) return at::silu(halves[0]) * halves[1];
  const Tensor gate = halves[0].clamp_max(swiglu_limit);
  return gate * (gate * swiglu_sharpness).sigmoid() *
         (halves[1].clamp(-swiglu_limit, swiglu_limit) + 1);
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

Weight decoded(const Weight& weight, at::ScalarType type) {
  if (!weight.format) return weight;
  std::vector<int64_t> shape = weight.value.sizes().vec();
  shape.back() = weight.columns();
  const Tensor bytes = weight.value.cpu().contiguous();
  const Tensor values = at::empty(shape, at::kFloat);
  decode_elements(static_cast<const char*>(bytes.data_ptr()), *weight.format,
                  std::span(pointer<float>(values), values.numel()));
  return {values.to(weight.value.device(), type)};
}

Weight quantised(const Tensor& values, ElementType format) {
  std::vector<int64_t> shape = values.sizes().vec();
  shape.back() = bytes_of(format, shape.back());
  const Tensor wide = values.to(at::kCPU, at::kFloat).contiguous();
  const Tensor bytes = at::empty(shape, at::kByte);
  encode_elements(std::span(pointer<float>(wide), wide.numel()), format,
                  static_cast<char*>(bytes.data_ptr()));
  return {.value = bytes.to(values.device()), .format = format};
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
  if (dropout.probability == 0) return x * dropout.gain;
  return x * dropout.gain * random_like(x, dropout.random, [&](uint64_t key, uint64_t counter) {
           return dropout_factor(key, counter, dropout.probability);
         });
}

Heads split_heads(const Tensor& qkv, const AttentionSpec& spec) {
  const auto parts = qkv.split_with_sizes(spec.widths(), 1);
  const auto by_head = [&](const Tensor& part, int64_t size) {
    return part.unflatten(1, {-1, size}).unflatten(0, {-1, spec.length}).transpose(1, 2);
  };
  const auto prepare = [&](const Tensor& part, const Weight& norm) {
    Tensor x = by_head(part, spec.head_dim);
    if (norm.defined()) x = rms_norm(x, norm.value, spec.eps);
    if (spec.rope.defined()) {
      const auto turn = spec.rope.narrow(0, 0, spec.length).chunk(2, -1);  // cosine, sine
      const auto half = x.slice(-1, 0, spec.rope.size(1)).chunk(2, -1);
      x = at::cat({half[0] * turn[0] - half[1] * turn[1], half[1] * turn[0] + half[0] * turn[1],
                   x.slice(-1, spec.rope.size(1)).to(at::kFloat)},
                  -1);
    }
    return x.to(qkv.dtype());
  };
  return {prepare(parts[0], spec.query_norm), prepare(parts[1], spec.key_norm),
          by_head(parts[2], spec.value_dim)};
}

Tensor attend(const Heads& heads, const AttentionSpec& spec) {
  const int64_t asked = heads.queries.size(2);
  const int64_t known = heads.keys.size(2);
  // The query heads that share a key-value head are the rows of one product.
  const auto multiply = [&](const Tensor& by_query_head, const Tensor& shared) {
    const int64_t sequences = shared.size(0);
    return by_query_head.reshape({sequences, spec.kv_heads, -1, shared.size(2)})
        .matmul(shared.to(at::kFloat))
        .view({sequences, spec.heads, asked, -1});
  };
  Tensor scores = multiply(heads.queries.to(at::kFloat), heads.keys.transpose(2, 3)) * spec.scale;
  const Tensor all = scores.new_ones({asked, known});
  Tensor hidden = all.triu(known - asked + 1);
  if (spec.window > 0) hidden = hidden + all.tril(known - asked - spec.window);
  scores = scores.masked_fill(hidden.to(at::kBool), -INFINITY);
  if (spec.sinks.defined()) {
    scores =
        at::cat({scores, spec.sinks.value.view({-1, 1, 1}).expand_as(scores.slice(3, 0, 1))}, 3);
  }
  const Tensor mixed = multiply(scores.softmax(-1).slice(3, 0, known), heads.values);
  return mixed.transpose(1, 2).flatten(2).flatten(0, 1).to(heads.queries.dtype()).contiguous();
}

Tensor self_attention(const Tensor& qkv, const AttentionSpec& spec) {
  if (!spec.documents) return attend(split_heads(qkv, spec), spec);
  std::vector<Tensor> outputs;
  AttentionSpec own = spec;
  for (const Tensor& document : qkv.split_with_sizes(spec.documents->lengths)) {
    own.length = document.size(0);
    outputs.push_back(attend(split_heads(document, own), own));
  }
  return at::cat(outputs);
}

Tensor apply_experts(const ExpertBatch& batch, const ExpertWeights& weights) {
  const auto ups = decoded(weights.up, batch.rows.scalar_type()).value.unbind();
  const auto downs = decoded(weights.down, batch.rows.scalar_type()).value.unbind();
  Tensor sum = batch.gates.new_zeros(batch.rows.sizes());
  for (int64_t expert = 0; expert < std::ssize(ups); ++expert) {
    const Tensor places = (batch.experts == expert).nonzero();  // [n, 2]: row, choice
    const Tensor rows = places.select(1, 0);
    const Tensor gates = batch.gates.index_select(0, rows).gather(1, places.narrow(1, 1, 1));
    const auto apply = [&](const Tensor& x, const Tensor& matrix, const Weight& bias,
                           const Adapter& adapter) {
      Tensor y = project(x, matrix, bias.defined() ? bias.value[expert] : Tensor());
      if (!adapter.defined()) return y;
      return y + project(project(x, adapter.a.value[expert], {}) * adapter.scale,
                         adapter.b.value[expert], {});
    };
    const Tensor hidden =
        apply(batch.rows.index_select(0, rows), ups[expert], weights.up_bias, weights.up_adapter);
    const Tensor output = apply(activate(hidden, weights.activation), downs[expert],
                                weights.down_bias, weights.down_adapter);
    sum = sum.index_add(0, rows, output * gates);
  }
  return sum.to(batch.rows.dtype());
}

Tensor cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& targets, float cap) {
  const Tensor logits = project(x, weight, {}).to(at::kFloat);
  const Tensor log_probabilities = (cap > 0 ? (logits / cap).tanh() * cap : logits).log_softmax(1);
  return -log_probabilities.gather(1, targets.to(at::kLong).view({-1, 1})).squeeze(1);
}

Tensor master_of(const AdamWShard& shard) {
  if (!shard.low_bits.defined()) return shard.value;
  const Tensor truncated = shard.value.to(at::kFloat)
                               .view(at::kInt)
                               .sub(shard.second_moment.signbit().to(at::kInt), 0x10000);
  return truncated.bitwise_or(shard.low_bits.to(at::kInt).bitwise_and(0xffff)).view(at::kFloat);
}

void set_master(const AdamWShard& shard, const Tensor& master) {
  shard.value.copy_(master);
  if (!shard.low_bits.defined()) return;
  shard.low_bits.copy_(master.view(at::kInt));
  const Tensor square = shard.second_moment.abs();
  shard.second_moment.copy_(square.neg().where(shard.value.abs().gt(master.abs()), square));
}

Tensor master_of(const MuonShard& shard) {
  if (!shard.low_bits.defined()) return shard.value;
  const Tensor low = shard.low_bits.to(at::kInt).bitwise_and(0xffff);
  const Tensor rounded = shard.value.to(at::kFloat).view(at::kInt);
  return rounded.sub(low.gt(0x8000).to(at::kInt), 0x10000).bitwise_or(low).view(at::kFloat);
}

void set_master(const MuonShard& shard, const Tensor& master) {
  shard.value.copy_(master);
  if (!shard.low_bits.defined()) return;
  const Tensor bits = master.view(at::kInt);
  shard.low_bits.copy_(bits.add(bits.bitwise_and(0x1ffff).eq(0x18000)));
}

Tensor newton_schulz(const Tensor& stack) {
  if (stack.size(1) > stack.size(2)) return newton_schulz(stack.mT()).mT();
  Tensor x = stack.div(stack.norm(2, {1, 2}, /*keepdim=*/true).clamp_min(NewtonSchulz::least_norm));
  for (int step = 0; step < NewtonSchulz::steps; ++step) {
    const Tensor gram = x.bmm(x.mT());
    x = x.baddbmm(gram.baddbmm(gram, gram, NewtonSchulz::b, NewtonSchulz::c), x, NewtonSchulz::a);
  }
  return x.mul_(muon_scale(stack.size(1), stack.size(2)));
}

}  // namespace conclave::reference
