#pragma once

#include <optional>

#include "core/kernels/ops/recurrent_shape.h"
#include "core/model/layers/mixer_spec.h"

namespace conclave {

// The shape of a Gated DeltaNet or Mamba-2 layer. RecurrentLayer computes it.
struct RecurrentSpec {
  int64_t width;
  RecurrentShape shape;
  bool conv_bias;
  bool bias;
  double norm_eps;

  // With the sizes that the keys leave open filled in.
  static RecurrentShape shape_of(const ModelConfig& model, Recurrence rule);

  static std::optional<RecurrentSpec> at(const ModelConfig& model, int64_t layer);
  static void check(const ModelConfig& model, const KeyConflict& conflict);
  bool operator==(const RecurrentSpec&) const = default;

  void declare(const Declarer& add) const;
  [[nodiscard]] LayerCost cost_per_token(bool on_gpu) const;
  [[nodiscard]] std::unique_ptr<const Mixer> make_layer(const std::string& prefix,
                                                        const LayerContext& context) const;
};

}  // namespace conclave
