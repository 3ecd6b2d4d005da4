#pragma once

#include "core/formats/families/family.h"
#include "core/formats/hugging_face/weight_files.h"
#include "core/formats/hugging_face/wrapper.h"

namespace conclave {

// What a config.json says. A family or a setting that we do not implement is an InputError that
// names it.
struct HuggingFaceSettings {
  explicit HuggingFaceSettings(const Path& file);

  const Family* family = nullptr;
  const Wrapper* wrapper = nullptr;
  // Only `model`, `moe` and lora.published are set. A dense model has one expert here.
  Config config;
  Quantization quantization;
  int64_t step = 0;  // zero unless we exported it
  int64_t prediction_layers = 0;
  std::vector<std::string> warnings;
};

// A folder's weights. Opening reads only the headers. A tensor that is missing, unexpected or
// misshapen is an InputError that names it.
struct HuggingFaceModel {
  HuggingFaceModel(const Path& folder, const HuggingFaceSettings& settings);

  ForeignWeights weights;
  // What Conclave does not run: a wrapper's towers, and the layers for multi-token prediction.
  WeightTensors untrained;
};

}  // namespace conclave
