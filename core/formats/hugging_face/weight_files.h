#pragma once

// The tensors in a Hugging Face folder's safetensors files. A quantised one can be read widened or
// as blocks, and its scales do not appear as a tensor.

#include "core/formats/families/foreign_weights.h"
#include "core/formats/hugging_face/quantization.h"

namespace conclave {

// Whether the folder has a whole model's weights.
bool holds_weights(const Path& folder);

// The folder's safetensors files, in order of name.
std::vector<Path> list_weight_files(const Path& folder);

// Reads no weights. A quantised tensor has the shape of its values. In MXFP4 it has the name of its
// blocks, and in int4 the name that it had before it was packed.
WeightTensors open_weight_files(const Path& folder, const Quantization& quantization);

}  // namespace conclave
