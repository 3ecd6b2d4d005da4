#include "core/model/layers/attention/heads_layer.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>

#include "core/kernels/support/trace.h"

namespace conclave {
namespace {

// A CPU's kernel takes each key head by itself in any case.
HeadShape head_shape(const HeadsSpec& spec, const LayerContext& context) {
  const auto columns = [spec](const HeadRange& range, bool repeats_key) {
    const int64_t keys = spec.heads * spec.head_dim;
    const int64_t values = keys + spec.kv_heads * spec.head_dim;
    return std::vector<Columns>{
        {range.first * spec.head_dim, range.count * spec.head_dim},
        {keys + range.first_key * spec.head_dim, range.key_count * spec.head_dim, repeats_key},
        {values + range.first_key * spec.value_dim, range.key_count * spec.value_dim, repeats_key}};
  };
  return {.heads = spec.heads,
          .key_heads = spec.kv_heads,
          .input_width = spec.qkv_width(),
          .value_dim = spec.value_dim,
          .columns = columns,
          .may_split_keys = !context.repeatable,
          .is_by_key = context.repeatable && !context.parameters.device().is_cpu()};
}

AttentionSpec narrowed(AttentionSpec spec, const HeadRange& heads, const WeightRows& sinks) {
  spec.heads = heads.count;
  spec.kv_heads = heads.key_count;
  spec.sinks = sinks.weight();
  return spec;
}

}  // namespace

HeadsLayer::HeadsLayer(const HeadsSpec& spec, const std::string& prefix,
                       const LayerContext& context)
    : spec_(spec),
      kernels_(context.kernels),
      activations_(
          at::device(context.parameters.device()).dtype(context.parameters.compute_type())),
      repeatable_(context.repeatable),
      context_shares_(context.context_shares),
      split_(head_shape(spec, context), context.ordinal),
      rope_(context.rope),
      sinks_(context.parameters.at_if(spec.has_sinks, prefix + "sinks")),
      output_(context, prefix + "output", spec.output_bias) {}

AttentionSpec HeadsLayer::kernel_spec(int64_t length) const {
  return {.length = length,
          .heads = spec_.heads,
          .kv_heads = spec_.kv_heads,
          .head_dim = spec_.head_dim,
          .rope = rope_->first(spec_.rope, length),
          .repeatable = repeatable_,
          .value_dim = spec_.value_dim,
          .scale = spec_.scale,
          .window = spec_.window,
          .sinks = sinks_};
}

AttentionSpec HeadsLayer::spec_for(const Batch& batch) const {
  AttentionSpec spec = kernel_spec(batch.length());
  spec.documents = batch.documents.get();
  spec.lengths_vary = spec.documents != nullptr;
  return spec;
}

Tensor HeadsLayer::gated(const Tensor& attended, const Projected& projected) const {
  return spec_.has_gate ? kernels_.gate->forward(attended, projected.back()) : attended;
}

// `saved` is what `project` returns, then the heads' output, then what the split saves. A share
// with no tokens only runs its heads for the others.
Tensor HeadsLayer::forward(const Tensor& x, const Batch& batch, std::vector<Tensor>& saved) const {
  const TraceRange range(Phase::attention);
  const bool has_tokens = x.size(0) > 0;
  const Projected projected =
      has_tokens ? project(x) : Projected{x.new_empty({0, spec_.qkv_width()})};
  saved.assign(projected.begin(), projected.end());
  if (!backward_reads_result()) saved[0].reset();
  saved.emplace_back();
  const Tensor attended =
      split_.forward(projected[0], batch, saved, [&](const HeadRange& heads, const Tensor& qkv) {
        const WeightRows sinks(sinks_, {{heads.first, heads.count}});
        AttentionOutput result =
            kernels_.attention->forward(qkv, narrowed(spec_for(batch), heads, sinks));
        result.saved.insert(result.saved.begin(), result.output);
        return result.saved;
      });
  saved[projected.size()] = attended;
  return has_tokens ? output_.forward(gated(attended, projected)) : x;
}

Tensor HeadsLayer::backward(const Tensor& d_y, const Tensor& x, const Batch& batch,
                            const std::vector<Tensor>& saved, DeferredProducts* later) const {
  const TraceRange range(Phase::attention);
  const bool has_tokens = d_y.size(0) > 0;
  Projected projected;
  std::copy_n(saved.begin(), projected.size(), projected.begin());
  const Tensor& attended = saved[projected.size()];
  Tensor d_attended = has_tokens ? Tensor() : attended;
  if (has_tokens) output_.backward(d_y, gated(attended, projected), d_attended, later);
  if (has_tokens && spec_.has_gate)
    projected.back() = kernels_.gate->backward(d_attended, attended, projected.back());
  const Tensor d_qkv =
      split_.backward(d_attended, batch, std::span(saved).subspan(projected.size() + 1),
                      [&](const HeadRange& heads, const Tensor& d_output, const Tensor& qkv,
                          std::span<const Tensor> result) {
                        const WeightRows sinks(sinks_, {{heads.first, heads.count}});
                        Tensor gradient = kernels_.attention->backward(
                            d_output, qkv, {result[0], {result.begin() + 1, result.end()}},
                            narrowed(spec_for(batch), heads, sinks));
                        sinks.return_gradient();
                        return gradient;
                      });
  return has_tokens ? project_backward(d_qkv, x, projected, later) : d_y;
}

std::unique_ptr<MixerState> HeadsLayer::new_state() const {
  return std::make_unique<CachedPages>(spec_.window);
}

KeyValueCache HeadsLayer::remember(const Projected& projected, const AttentionSpec& spec,
                                   const Batch& batch, std::span<const MixerRun> runs) const {
  KeyValueCache cache = CachedPages::open(runs, batch, projected[0], spec, spec.head_dim);
  kernels_.attention->append(projected[0], spec, cache);
  return cache;
}

Tensor HeadsLayer::recall(const Tensor& qkv, const AttentionSpec& spec, const KeyValueCache& cache,
                          MixerState& /*any_state*/) const {
  return kernels_.attention->attend(qkv, spec, cache);
}

// The training kernel takes the prompts, whose queries it multiplies in blocks.
Tensor HeadsLayer::extend(const Tensor& x, const Batch& batch,
                          std::span<const MixerRun> runs) const {
  const TraceRange range(Phase::attention);
  int64_t longest = 0;
  int64_t in_prompts = 0;
  for (const MixerRun& run : runs) {
    longest = std::max(longest, run.position + run.count);
    if (run.position == 0) in_prompts += run.count;
  }
  const AttentionSpec spec = kernel_spec(longest);
  const Projected projected = project(x);
  KeyValueCache cache = remember(projected, spec, batch, runs);

  std::vector<Tensor> attended;
  if (in_prompts > 0) {
    attended.push_back(
        kernels_.attention->forward(projected[0].slice(0, 0, in_prompts), spec_for(batch)).output);
  }
  std::erase_if(cache.runs, [](const CachedRun& run) { return run.position == 0; });
  if (!cache.runs.empty()) {
    cache.positions = cache.positions.slice(0, in_prompts);
    attended.push_back(recall(projected[0].slice(0, in_prompts), spec, cache, *runs[0].state));
  }
  CachedPages::close(runs);
  return output_.forward(gated(attended.size() == 1 ? attended[0] : at::cat(attended), projected));
}

std::string HeadsLayer::choose_back_end(int64_t tokens, bool is_ragged) const {
  // Ragged batches have no one shape, and may be far shorter than the context.
  if (is_ragged) tokens = std::min<int64_t>(spec_.context_length, 1024);
  const HeadRange heads = split_.pieces(context_shares_)[0].heads;
  AttentionSpec spec = narrowed(kernel_spec(is_ragged ? tokens : spec_.context_length), heads,
                                {sinks_, {{heads.first, heads.count}}});
  spec.lengths_vary = is_ragged;
  return kernels_.attention->choose_back_end(at::zeros({tokens, spec.qkv_width()}, activations_),
                                             spec);
}

}  // namespace conclave
