#pragma once

// A publisher's quantised matrices, whose codes and scales are tensors of their own.

#include "core/formats/families/foreign_weights.h"
#include "core/formats/hugging_face/quantization.h"

namespace conclave {

// A tensor as a safetensors file has it.
struct TensorInFile {
  std::shared_ptr<const SafetensorsFile> file;
  const StoredTensor* stored;  // in that file's entries
};

using TensorsInFiles = std::map<std::string, TensorInFile>;  // by name

// Takes each matrix that `quantization` explains out of `tensors`, with its scales. A part that is
// missing or misshapen is an InputError, and so is reading a row that has a damaged code or scale.
WeightTensors take_quantised_tensors(TensorsInFiles& tensors, const Quantization& quantization);

}  // namespace conclave
