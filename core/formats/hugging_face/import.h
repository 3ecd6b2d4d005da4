#pragma once

#include "core/formats/families/foreign_tensors.h"

namespace conclave {

// A folder with a Qwen3-MoE, a dense Qwen3, or one of our own exports. Opening reads only the
// headers. A setting that we do not implement, and a tensor that is missing, unexpected or
// misshapen, is an InputError that names it.
class HuggingFaceModel {
 public:
  explicit HuggingFaceModel(const Path& folder);

  // A dense model is described as having one expert.
  [[nodiscard]] const ModelConfig& model() const { return model_; }
  [[nodiscard]] const MoeConfig& moe() const { return moe_; }
  [[nodiscard]] bool is_dense() const { return is_dense_; }
  [[nodiscard]] bool is_fp32() const;
  [[nodiscard]] int64_t step() const { return step_; }  // zero unless we exported it

  // The weights of a model with this one's shape, which may add router noise. A dense model may
  // also be given more experts, and its feed-forward layer is then copied into each.
  // What the files lack comes from `fresh`.
  [[nodiscard]] std::shared_ptr<const TensorSource> weights(
      std::shared_ptr<const TensorSource> fresh) const;

  struct Piece {
    int64_t start;  // in the parameter
    int64_t size;
    std::shared_ptr<const SafetensorsFile> file;
    std::string tensor;
  };
  using Pieces = std::map<std::string, std::vector<Piece>>;  // by parameter, in order of start

 private:
  Pieces pieces_;
  ModelConfig model_;
  MoeConfig moe_;
  bool is_dense_ = false;
  int64_t step_ = 0;
};

}  // namespace conclave
