#pragma once

// RoPE's frequencies and magnitude under each kind of scaling. docs/model.md has the formulas.

#include "core/config.h"

namespace conclave {

// The angle per position of each pair of elements. It is empty with learned positions.
std::vector<double> rope_frequencies(const ModelConfig& model);

// The factor on RoPE's cosines and sines.
double rope_magnitude(const RopeConfig& rope);

// The factor on attention's scores.
double attention_scale(const ModelConfig& model);

}  // namespace conclave
