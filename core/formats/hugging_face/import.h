#pragma once

#include "core/formats/families/family.h"

namespace conclave {

// A folder with a model of a known family. Opening reads only the
// headers. A setting that we do not implement, and a tensor that is missing, unexpected or
// misshapen, is an InputError that names it.
class HuggingFaceModel {
 public:
  explicit HuggingFaceModel(const Path& folder);

  // Only its `model` and `moe` sections are set. A dense model is described as having one expert.
  [[nodiscard]] const Config& config() const { return config_; }
  [[nodiscard]] bool is_dense() const { return is_dense_; }
  [[nodiscard]] bool is_fp32() const;
  [[nodiscard]] int64_t step() const { return step_; }  // zero unless we exported it

  // The weights of a model with this one's shape, which may add router noise. A dense model may
  // also be given more experts, and its feed-forward layer is then copied into each.
  // What only training uses, and a dense model's new router, come from `fresh`.
  [[nodiscard]] std::shared_ptr<const TensorSource> weights(
      std::shared_ptr<const TensorSource> fresh) const;

  // Consecutive elements of a parameter, and where the files have them.
  struct Piece {
    int64_t start;  // in the parameter
    int64_t size;
    std::shared_ptr<const SafetensorsFile> file;
    std::string tensor;
    int64_t offset;  // in the tensor
    bool repeats;    // for the one expert of a dense model, which is copied into every expert
  };
  using Pieces = std::map<std::string, std::vector<Piece>>;  // by parameter, in order of start

 private:
  Pieces pieces_;
  Config config_;
  bool is_dense_ = false;
  int64_t step_ = 0;
};

}  // namespace conclave
