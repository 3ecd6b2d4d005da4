#pragma once

// RoPE's frequencies and magnitude under each kind of scaling. docs/model.md has the formulas.

#include "core/config.h"

namespace conclave {

// The model's settings as they hold in a layer's attention, with any of model.full_* applied.
ModelConfig as_in_layer(ModelConfig model, int64_t layer);

// The angle per position of each pair of elements. It is empty without RoPE.
std::vector<double> rope_frequencies(const ModelConfig& model);

// The factor on RoPE's cosines and sines.
double rope_magnitude(const RopeConfig& rope);

struct RopeSpec {
  static RopeSpec in_layer(const ModelConfig& model, int64_t layer);
  auto operator<=>(const RopeSpec&) const = default;

  std::vector<double> frequencies;
  double magnitude;
};

// The factor on attention's scores.
double attention_scale(const ModelConfig& model);

}  // namespace conclave
