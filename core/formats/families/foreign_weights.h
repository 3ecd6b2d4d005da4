#pragma once

// Our parameters, read from the tensors of another program's files.

#include <functional>
#include <memory>

#include "core/formats/families/foreign_tensors.h"

namespace conclave {

struct WeightTensor {
  Path file;
  std::vector<int64_t> shape;
  ElementType type;
  // Reads elements [start, start + out.size()) of the flattened tensor.
  std::function<void(int64_t start, std::span<float> out)> read;
  // If it is quantised, and its rows are whole blocks of blocks.h: their format, and a reader of
  // the whole blocks from element `start` on.
  std::optional<ElementType> format;
  std::function<void(int64_t start, std::span<char> out)> read_blocks;
};

using WeightTensors = std::map<std::string, WeightTensor>;  // by name

class ForeignWeights {
 public:
  ForeignWeights() = default;
  // Takes the model's tensors out of `tensors`, which are those of `source`. One that is missing or
  // misshapen is an InputError that names it.
  ForeignWeights(WeightTensors& tensors, const ModelSpec& spec, const TensorNames& names,
                 const Path& source);

  [[nodiscard]] ElementType type_of(const std::string& parameter) const {
    return pieces_.at(parameter)[0].tensor->type;
  }

  // The parameters that can be read as their publisher's blocks. It is null if there are none.
  [[nodiscard]] std::shared_ptr<const PublishedFormats> formats() const;

  // The weights of a model with this one's shape, which may add router noise. What only training
  // uses, and a dense model's router, come from `fresh`.
  [[nodiscard]] std::shared_ptr<const TensorSource> with(
      std::shared_ptr<const TensorSource> fresh) const;

  // Consecutive elements of a parameter, and where the files have them.
  struct Piece {
    int64_t start;  // in the parameter
    int64_t size;
    std::shared_ptr<const WeightTensor> tensor;
    int64_t offset;  // in the tensor, once its blocks are in our order
    Reordering reordering;
    Coding coding;
  };
  using Pieces = std::map<std::string, std::vector<Piece>>;  // by parameter, in order of start

 private:
  Pieces pieces_;
};

}  // namespace conclave
