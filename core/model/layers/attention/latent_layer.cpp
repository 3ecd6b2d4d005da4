#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/eye.h>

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

// A row of the cache is the rotary key, and then the normalised latent.
struct CachedLatents final : CachedPages {
  using CachedPages::CachedPages;

  [[nodiscard]] std::unique_ptr<MixerState> fork() const override {
    return std::make_unique<CachedLatents>(*this);
  }

  // The projection up, with any adapter, as [heads, plain_dim + value_dim, kv_rank]. All forks
  // share it.
  std::shared_ptr<Tensor> up = std::make_shared<Tensor>();
};

// Attention whose queries, keys and values are projected up from narrow, normalised latents.
class LatentLayer final : public HeadsLayer {
 public:
  LatentLayer(const LatentSpec& spec, const std::string& prefix, const LayerContext& context);

 private:
  [[nodiscard]] Projected project(const Tensor& x) const override;
  [[nodiscard]] Tensor project_backward(const Tensor& d_qkv, const Tensor& x,
                                        const Projected& saved,
                                        DeferredProducts* later) const override;

  [[nodiscard]] std::unique_ptr<MixerState> new_state() const override {
    return std::make_unique<CachedLatents>(spec_.window);
  }
  [[nodiscard]] KeyValueCache remember(const Projected& projected, const AttentionSpec& spec,
                                       const Batch& batch,
                                       std::span<const MixerRun> runs) const override;
  [[nodiscard]] Tensor recall(const Tensor& qkv, const AttentionSpec& spec,
                              const KeyValueCache& cache, MixerState& any_state) const override;
  [[nodiscard]] Tensor recall_expanded(const Tensor& qkv, const AttentionSpec& spec,
                                       const KeyValueCache& cache) const;
  // Attention on the cache's rows as they are: one key head, whose end is its value.
  [[nodiscard]] AttentionSpec on_latents(AttentionSpec spec, int64_t heads) const;

  LatentSpec spec_;
  bool generates_exactly_;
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
      generates_exactly_(context.generates_exactly()),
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

AttentionSpec LatentLayer::on_latents(AttentionSpec spec, int64_t heads) const {
  spec.heads = heads;
  spec.kv_heads = 1;
  spec.head_dim = spec_.rope_dim + spec_.kv_rank;
  spec.value_dim = spec_.kv_rank;
  return spec;
}

KeyValueCache LatentLayer::remember(const Projected& projected, const AttentionSpec& spec,
                                    const Batch& batch, std::span<const MixerRun> runs) const {
  const Tensor rotary = projected[0].narrow(1, spec_.heads * spec_.head_dim, spec_.rope_dim);
  const Tensor& latents = projected[kv_latent];
  const AttentionSpec narrow = on_latents(spec, 1);  // the key stands in for a query
  KeyValueCache cache = CachedPages::open(runs, batch, latents, narrow, spec_.rope_dim);
  kernels().attention->append(at::cat({rotary, latents, rotary, latents, latents}, 1), narrow,
                              cache);
  return cache;
}

// The projection up is applied to the queries and to the result, and never to the cache.
Tensor LatentLayer::recall(const Tensor& qkv, const AttentionSpec& spec, const KeyValueCache& cache,
                           MixerState& any_state) const {
  if (generates_exactly_) return recall_expanded(qkv, spec, cache);
  Tensor& up = *static_cast<CachedLatents&>(any_state).up;
  if (!up.defined()) {
    up = kv_up_.forward(at::eye(spec_.kv_rank, qkv.options()))
             .t()
             .contiguous()
             .unflatten(0, {spec_.heads, -1});
  }
  const auto by_head = [&](const Tensor& x) { return x.unflatten(1, {spec_.heads, -1}); };
  const auto times = [](const Tensor& heads, const Tensor& matrices) {
    return heads.transpose(0, 1).bmm(matrices).transpose(0, 1);
  };
  const Tensor queries = by_head(qkv.narrow(1, 0, spec_.heads * spec_.head_dim));
  const AttentionSpec narrow = on_latents(spec, spec_.heads);
  const Tensor asking = qkv.new_empty({qkv.size(0), narrow.qkv_width()});  // no key of it is read
  const Tensor absorbed = by_head(asking.narrow(1, 0, narrow.heads * narrow.head_dim));
  absorbed.narrow(2, 0, spec_.rope_dim).copy_(queries.narrow(2, 0, spec_.rope_dim));
  absorbed.slice(2, spec_.rope_dim)
      .copy_(times(queries.slice(2, spec_.rope_dim), up.narrow(1, 0, spec_.plain_dim())));
  const Tensor mixed = by_head(kernels().attention->attend(asking, narrow, cache));
  return times(mixed, up.slice(1, spec_.plain_dim()).mT()).flatten(1).contiguous();
}

// Training's sums need each head's keys and values, so they are made again for every token.
Tensor LatentLayer::recall_expanded(const Tensor& qkv, const AttentionSpec& spec,
                                    const KeyValueCache& cache) const {
  std::vector<Tensor> outputs;
  for (int64_t first = 0; const CachedRun& run : cache.runs) {
    std::vector<Tensor> pages(run.pages.begin(), run.pages.end());
    for (Tensor& page : pages) {
      if (!page.defined()) continue;
      const Tensor plain = kv_up_.forward(page[0].slice(1, spec_.rope_dim).contiguous());
      page = at::cat({page.narrow(2, 0, spec_.rope_dim).expand({spec_.heads, -1, -1}),
                      plain.unflatten(1, {spec_.heads, -1}).transpose(0, 1)},
                     2)
                 .contiguous();
    }
    outputs.push_back(kernels().attention->attend(qkv.narrow(0, first, run.count), spec,
                                                  {cache.device,
                                                   {{run.position, run.count, pages}},
                                                   cache.positions.narrow(0, first, run.count),
                                                   spec.head_dim}));
    first += run.count;
  }
  return at::cat(outputs);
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
