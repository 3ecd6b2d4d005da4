#pragma once

#include "core/formats/families/family.h"
#include "core/formats/hugging_face/weight_files.h"

namespace conclave {

// What a config.json says. A family or a setting that we do not implement is an InputError that
// names it.
struct HuggingFaceSettings {
  explicit HuggingFaceSettings(const Path& file);

  const Family* family = nullptr;
  Config config;  // only `model` and `moe` are set; a dense model is described as having one expert
  Quantization quantization;
  int64_t step = 0;  // zero unless we exported it
  int64_t prediction_layers = 0;
  std::vector<std::string> warnings;
};

// A folder's weights. Opening reads only the headers. A tensor that is missing, unexpected or
// misshapen is an InputError that names it.
class HuggingFaceModel {
 public:
  HuggingFaceModel(const Path& folder, const HuggingFaceSettings& settings);

  [[nodiscard]] bool is_fp32() const;
  // Of what the model has that Conclave leaves out.
  [[nodiscard]] const std::vector<std::string>& warnings() const { return warnings_; }

  // The weights of a model with this one's shape, which may add router noise. What only training
  // uses, and a dense model's router, come from `fresh`.
  [[nodiscard]] std::shared_ptr<const TensorSource> weights(
      std::shared_ptr<const TensorSource> fresh) const;

  // Consecutive elements of a parameter, and where the files have them.
  struct Piece {
    int64_t start;  // in the parameter
    int64_t size;
    std::shared_ptr<const WeightTensor> tensor;
    int64_t offset;  // in the tensor, once its blocks are in our order
    Reordering reordering;
  };
  using Pieces = std::map<std::string, std::vector<Piece>>;  // by parameter, in order of start

 private:
  Pieces pieces_;
  std::vector<std::string> warnings_;
};

}  // namespace conclave
