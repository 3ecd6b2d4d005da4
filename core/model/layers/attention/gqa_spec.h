#pragma once

#include "core/model/layers/attention/heads_spec.h"

namespace conclave {

// The shape of a grouped-query attention layer. GqaLayer computes it.
struct GqaSpec : HeadsSpec {
  bool qkv_bias;
  bool qk_norm;
  NormScope norm_scope;
  double norm_eps;
  double clip;          // bounds the queries, keys and values after the norm; 0: nothing does
  bool value_norm;      // an RMSNorm with no weight on each head's value
  bool keys_as_values;  // the values are the keys before their norm, and have no projection

  static std::optional<GqaSpec> at(const ModelConfig& model, int64_t layer);
  static void check(const ModelConfig& model, const KeyConflict& conflict);
  bool operator==(const GqaSpec&) const = default;

  // The attention kernel can fuse a norm of each head, unless the result must be clipped.
  [[nodiscard]] bool has_separate_norms() const {
    return qk_norm && (norm_scope == NormScope::width || clip > 0);
  }

  // The rows of the `qkv` parameter. With a gate, each head has its query's rows and then its
  // gate's.
  [[nodiscard]] std::vector<ParameterPart> parts() const;
  [[nodiscard]] int64_t projected_width() const;

  void declare(const Declarer& add) const;
  [[nodiscard]] LayerCost cost_per_token(bool on_gpu) const;
  [[nodiscard]] std::unique_ptr<const Mixer> make_layer(const std::string& prefix,
                                                        const LayerContext& context) const;
};

}  // namespace conclave
