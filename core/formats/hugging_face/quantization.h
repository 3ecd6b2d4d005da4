#pragma once

// What the quantization_config of a config.json says.

#include <functional>
#include <optional>

#include "core/elements/element_type.h"
#include "core/formats/families/config_file.h"

namespace conclave {

struct Quantization {
  enum class Method : std::uint8_t { none, block_fp8, mxfp4, int4 };

  Method method = Method::none;
  int64_t block_rows = 1;  // the weights that share a scale
  int64_t block_columns = 1;
  std::function<bool(const std::string& module)> converts;  // by the lists of modules

  // The format of blocks.h that holds a quantised matrix of this width unchanged, if one does.
  [[nodiscard]] std::optional<ElementType> format_for(int64_t width) const;

  // Likewise for a projection's tensor, if the settings say that it is quantised. It is for use
  // without the weights: where the files are at hand, they decide.
  [[nodiscard]] std::optional<ElementType> format_of(const std::string& name, int64_t width) const;
};

// A setting that Conclave does not implement is an InputError that names it.
Quantization read_quantization(const ConfigFile& file);

}  // namespace conclave
