#pragma once

// Stochastic rounding of weights. A published model lies on bf16's grid, and a short fine-tune
// moves most weights by less than half a step of it, so rounding to nearest would put them back.

#include <memory>

#include "core/elements/elements.h"
#include "core/model/spec.h"

namespace conclave {

// Moves elements [start, start + values.size()) of a parameter to one of their two neighbours in
// `type`, each with the chance that leaves its mean unchanged. The draw depends only on the name
// and the index, and a value that `type` holds stays. One beyond its range is an InputError.
void round_without_bias(std::span<float> values, ElementType type, const std::string& name,
                        int64_t start);

// `blocks` are those of the quantised matrix that `values` were trained from. A block that has
// hardly moved keeps its scales, and its codes are rounded in that way. Any other is encoded anew.
void round_onto_blocks(std::span<const float> values, ElementType type, const std::string& name,
                       int64_t start, char* blocks);

// Weights that adapters have been added into, as `config`'s model should load them: with
// train.precision bf16 their matrices are rounded in that way, and otherwise they are as given. A
// matrix that is wanted in the quantised format that it has in `base` is rounded onto those blocks.
std::shared_ptr<const TensorSource> rounded_for(const Config& config,
                                                std::shared_ptr<const TensorSource> merged,
                                                std::shared_ptr<const TensorSource> base);

// The most that rounding can change a value of this magnitude, or in a quantised format any value
// in a block with it.
double largest_rounding(double magnitude, ElementType type);

}  // namespace conclave
