#include <ATen/ops/arange.h>

#include "core/model/layers/attention/heads_layer.h"
#include "core/model/layers/attention/latent_spec.h"

namespace conclave {
namespace {

// Indices into Projected, whose first tensor is the result.
enum SavedByLatent : std::uint8_t { raw_query_latent = 1, query_latent, raw_kv_latent, kv_latent };

// The projections' outputs, or their gradients. Each is [N, heads, size], with one head of
// `rotary_keys` standing for all.
struct Projections {
  Tensor queries;      // plain, then rotary
  Tensor keys_values;  // the plain keys, then the values
  Tensor rotary_keys;
};

// Calls pair(a part of `qkv`, the same elements in the projections) until both are covered. The
// attention kernel wants a head's rotary part first, with its pairs half of that part apart.
// Queries and keys are reordered alike, so their products stay the same.
void for_each_part(const Tensor& qkv, const Projections& own, const LatentSpec& spec,
                   const std::function<void(const Tensor& in_qkv, const Tensor& projected)>& pair) {
  const auto heads = [&](int64_t index, int64_t size) {
    return qkv.narrow(1, index * spec.heads * spec.head_dim, spec.heads * size)
        .unflatten(1, {-1, size});
  };
  const auto pair_head = [&](const Tensor& target, const Tensor& rotary, const Tensor& plain) {
    const int64_t half = spec.rope_dim / 2;
    for (const int64_t i : {0, 1}) {
      pair(target.narrow(2, i * half, half),
           spec.is_interleaved ? rotary.slice(2, i, {}, 2) : rotary.narrow(2, i * half, half));
    }
    pair(target.slice(2, spec.rope_dim), plain.narrow(2, 0, spec.plain_dim()));
  };
  pair_head(heads(0, spec.head_dim), own.queries.slice(2, spec.plain_dim()), own.queries);
  pair_head(heads(1, spec.head_dim), own.rotary_keys, own.keys_values);
  pair(heads(2, spec.value_dim), own.keys_values.slice(2, spec.plain_dim()));
}

// Attention whose queries, keys and values are projected up from narrow, normalised latents.
class LatentLayer final : public HeadsLayer {
 public:
  LatentLayer(const LatentSpec& spec, const std::string& prefix, const LayerContext& context);

 private:
  [[nodiscard]] Projected project(const Tensor& x) const override;
  [[nodiscard]] Tensor project_backward(const Tensor& d_qkv, const Tensor& x,
                                        const Projected& saved,
                                        DeferredProducts* later) const override;

  LatentSpec spec_;
  std::optional<Projection> query_down_;
  RmsNorm query_norm_;
  Projection query_;  // from the latent, or without one from the input
  Projection kv_down_;
  RmsNorm kv_norm_;
  Projection kv_up_;
};

LatentLayer::LatentLayer(const LatentSpec& spec, const std::string& prefix,
                         const LayerContext& context)
    : HeadsLayer(spec, prefix, context),
      spec_(spec),
      query_norm_(context, prefix + "query_latent_norm", LatentSpec::norm_eps, spec.query_rank > 0),
      query_(context, prefix + (spec.query_rank > 0 ? "query_up" : "query")),
      kv_down_(context, prefix + "kv_down", spec.has_bias),
      kv_norm_(context, prefix + "kv_latent_norm", LatentSpec::norm_eps),
      kv_up_(context, prefix + "kv_up") {
  if (spec.query_rank > 0) query_down_.emplace(context, prefix + "query_down", spec.has_bias);
}

HeadsLayer::Projected LatentLayer::project(const Tensor& x) const {
  const Tensor narrow_queries = query_down_ ? query_down_->forward(x) : Tensor();
  const Tensor for_queries = query_down_ ? query_norm_.of(narrow_queries) : x;
  const Tensor down = kv_down_.forward(x);
  const Tensor narrow_keys = down.narrow(1, 0, spec_.kv_rank).contiguous();
  const Tensor for_keys = kv_norm_.of(narrow_keys);
  const Projections projections{query_.forward(for_queries).unflatten(1, {spec_.heads, -1}),
                                kv_up_.forward(for_keys).unflatten(1, {spec_.heads, -1}),
                                down.slice(1, spec_.kv_rank).unsqueeze(1)};
  const Tensor qkv = x.new_empty({x.size(0), spec_.qkv_width()});
  for_each_part(qkv, projections, spec_,
                [](const Tensor& in_qkv, const Tensor& projected) { in_qkv.copy_(projected); });
  return {qkv, narrow_queries, for_queries, narrow_keys, for_keys};
}

Tensor LatentLayer::project_backward(const Tensor& d_qkv, const Tensor& x, const Projected& saved,
                                     DeferredProducts* later) const {
  const int64_t tokens = x.size(0);
  const auto by_head = [&](int64_t size) { return x.new_empty({tokens, spec_.heads, size}); };
  const Projections d{by_head(spec_.head_dim), by_head(spec_.plain_dim() + spec_.value_dim),
                      by_head(spec_.rope_dim)};
  for_each_part(d_qkv, d, spec_,
                [](const Tensor& in_qkv, const Tensor& projected) { projected.copy_(in_qkv); });

  Tensor d_latent;
  kv_up_.backward(d.keys_values.flatten(1), saved[kv_latent], d_latent, later);
  const Tensor d_down = x.new_empty({tokens, spec_.kv_rank + spec_.rope_dim});
  d_down.narrow(1, 0, spec_.kv_rank).copy_(kv_norm_.gradient_of(saved[raw_kv_latent], d_latent));
  // Unlike ATen's sum, this one has the same order on any number of threads.
  const Tensor heads =
      at::arange(tokens * spec_.heads, x.options().dtype(at::kInt)).view({tokens, -1});
  d_down.slice(1, spec_.kv_rank)
      .copy_(kernels().rows->gather_sum(d.rotary_keys.flatten(0, 1), heads));
  Tensor d_x;
  kv_down_.backward(d_down, x, d_x, later);

  if (!query_down_) {
    query_.backward(d.queries.flatten(1), x, d_x, later);
    return d_x;
  }
  d_latent.reset();
  query_.backward(d.queries.flatten(1), saved[query_latent], d_latent, later);
  query_down_->backward(query_norm_.gradient_of(saved[raw_query_latent], d_latent), x, d_x, later);
  return d_x;
}

}  // namespace

std::unique_ptr<const Mixer> LatentSpec::make_layer(const std::string& prefix,
                                                    const LayerContext& context) const {
  return std::make_unique<LatentLayer>(*this, prefix, context);
}

}  // namespace conclave
