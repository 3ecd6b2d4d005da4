#include "core/model/layers/attention/gqa_spec.h"
#include "core/model/layers/attention/heads_layer.h"

namespace conclave {
namespace {

enum Saved : std::uint8_t { result, raw_queries, raw_keys, raw_values, gates };

// The queries, the keys and the values in the attention kernel's input, or in its gradient.
std::vector<Tensor> parts_of(const Tensor& qkv, const GqaSpec& spec) {
  return qkv.split_with_sizes(
      {spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim, spec.kv_heads * spec.value_dim},
      1);
}

// Calls pair(a part of `qkv` or of the gates, the same elements of the projection) until the
// projection is covered.
void for_each_projected(const Tensor& qkv, const Tensor& logits, const Tensor& projected,
                        const GqaSpec& spec,
                        const std::function<void(const Tensor& own, const Tensor& part)>& pair) {
  const int64_t queries = spec.heads * spec.head_dim;
  const int64_t first_key = spec.parts()[0].rows;
  const auto by_head = [&](const Tensor& x) { return x.unflatten(1, {spec.heads, -1}); };
  const Tensor heads = by_head(projected.narrow(1, 0, first_key));
  pair(by_head(qkv.narrow(1, 0, queries)), heads.narrow(2, 0, spec.head_dim));
  if (spec.has_gate) pair(by_head(logits), heads.slice(2, spec.head_dim));
  pair(qkv.narrow(1, queries, projected.size(1) - first_key), projected.slice(1, first_key));
}

// The bound as the tensor's type holds it, so that a clipped element equals it.
float bound_for(const Tensor& qkv, double clip) {
  const auto bound = static_cast<float>(clip);
  return qkv.scalar_type() == at::kBFloat16 ? static_cast<float>(at::BFloat16(bound)) : bound;
}

// Attention whose queries, keys and values are one projection of the input.
class GqaLayer final : public HeadsLayer {
 public:
  GqaLayer(const GqaSpec& spec, const std::string& prefix, const LayerContext& context);

 private:
  [[nodiscard]] Projected project(const Tensor& x) const override;
  [[nodiscard]] Tensor project_backward(const Tensor& d_qkv, const Tensor& x,
                                        const Projected& saved,
                                        DeferredProducts* later) const override;
  [[nodiscard]] bool backward_reads_result() const override { return spec_.clip > 0; }
  [[nodiscard]] AttentionSpec kernel_spec(int64_t length) const override;
  // For the queries, the keys or the values: the norm that the kernel does not fuse, or null.
  [[nodiscard]] const RmsNorm* separate_norm(size_t part) const;
  // Whether the projection differs from the kernel's input in its columns.
  [[nodiscard]] bool rearranges() const { return spec_.has_gate || spec_.keys_as_values; }

  GqaSpec spec_;
  Projection qkv_;
  RmsNorm query_norm_;
  RmsNorm key_norm_;
  std::optional<RmsNorm> value_norm_;
};

GqaLayer::GqaLayer(const GqaSpec& spec, const std::string& prefix, const LayerContext& context)
    : HeadsLayer(spec, prefix, context),
      spec_(spec),
      qkv_(context, prefix + "qkv", spec.qkv_bias),
      query_norm_(context, prefix + "query_norm", spec.norm_eps, spec.qk_norm),
      key_norm_(context, prefix + "key_norm", spec.norm_eps, spec.qk_norm) {
  if (spec.value_norm) value_norm_.emplace(context, spec.value_dim, spec.norm_eps);
}

AttentionSpec GqaLayer::kernel_spec(int64_t length) const {
  AttentionSpec spec = HeadsLayer::kernel_spec(length);
  if (spec_.has_separate_norms()) return spec;
  spec.query_norm = query_norm_.weight();
  spec.key_norm = key_norm_.weight();
  spec.eps = static_cast<float>(spec_.norm_eps);
  return spec;
}

const RmsNorm* GqaLayer::separate_norm(size_t part) const {
  if (part == 2) return value_norm_ ? &*value_norm_ : nullptr;
  if (!spec_.has_separate_norms()) return nullptr;
  return part == 0 ? &query_norm_ : &key_norm_;
}

HeadsLayer::Projected GqaLayer::project(const Tensor& x) const {
  const Tensor projected = qkv_.forward(x);
  const Tensor qkv = rearranges() ? x.new_empty({x.size(0), spec_.qkv_width()}) : projected;
  const std::vector<Tensor> parts = parts_of(qkv, spec_);
  Projected saved{qkv};
  if (spec_.has_gate) saved[gates] = x.new_empty({x.size(0), spec_.heads * spec_.value_dim});
  if (rearranges()) {
    for_each_projected(qkv, saved[gates], projected, spec_,
                       [](const Tensor& own, const Tensor& part) { own.copy_(part); });
  }
  if (spec_.keys_as_values) parts[2].copy_(parts[1]);
  for (size_t part = 0; part < parts.size(); ++part) {
    const RmsNorm* norm = separate_norm(part);
    if (!norm) continue;
    saved[raw_queries + part] = parts[part].clone(at::MemoryFormat::Contiguous);
    parts[part].copy_(norm->of(saved[raw_queries + part]));
  }
  if (spec_.clip > 0) qkv.clamp_(-bound_for(qkv, spec_.clip), bound_for(qkv, spec_.clip));
  return saved;
}

Tensor GqaLayer::project_backward(const Tensor& d_qkv, const Tensor& x, const Projected& saved,
                                  DeferredProducts* later) const {
  if (spec_.clip > 0) d_qkv.masked_fill_(saved[result].abs().ge(bound_for(d_qkv, spec_.clip)), 0);
  const std::vector<Tensor> parts = parts_of(d_qkv, spec_);
  for (size_t part = 0; part < parts.size(); ++part) {
    if (const RmsNorm* norm = separate_norm(part))
      parts[part].copy_(norm->gradient_of(saved[raw_queries + part], parts[part]));
  }
  if (spec_.keys_as_values) parts[1].add_(parts[2]);
  const Tensor d_projected =
      rearranges() ? x.new_empty({x.size(0), spec_.projected_width()}) : d_qkv;
  if (rearranges()) {
    for_each_projected(d_qkv, saved[gates], d_projected, spec_,
                       [](const Tensor& own, const Tensor& part) { part.copy_(own); });
  }
  Tensor d_x;
  qkv_.backward(d_projected, x, d_x, later);
  return d_x;
}

}  // namespace

std::unique_ptr<const Mixer> GqaSpec::make_layer(const std::string& prefix,
                                                 const LayerContext& context) const {
  return std::make_unique<GqaLayer>(*this, prefix, context);
}

}  // namespace conclave
