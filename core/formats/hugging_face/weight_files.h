#pragma once

// The tensors in a Hugging Face folder's safetensors files. Quantised ones are widened as they are
// read, and their scales do not appear as tensors.

#include <functional>
#include <memory>

#include "core/formats/families/config_file.h"
#include "core/formats/safetensors.h"

namespace conclave {

struct Quantization {
  enum class Method : std::uint8_t { none, block_fp8, mxfp4 };

  Method method = Method::none;
  int64_t block_rows = 0;  // for block_fp8
  int64_t block_columns = 0;
};

// Refuses any other quantization_config.
Quantization read_quantization(const ConfigFile& file);

struct WeightTensor {
  Path file;
  std::vector<int64_t> shape;
  ElementType type;
  // Reads elements [start, start + out.size()) of the flattened tensor.
  std::function<void(int64_t start, std::span<float> out)> read;
};

// By name. An MXFP4 tensor has the name of its blocks, and the shape of its values.
using WeightTensors = std::map<std::string, WeightTensor>;

// The folder's safetensors files, in order of name.
std::vector<Path> list_weight_files(const Path& folder);

// Reads only the headers.
WeightTensors open_weight_files(const Path& folder, const Quantization& quantization);

}  // namespace conclave
