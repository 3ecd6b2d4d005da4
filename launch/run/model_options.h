#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace conclave {

// Which stored model to open, and how to run it.
struct ModelOptions {
  std::string path;
  std::string device = "auto";
  std::optional<std::string> precision;
  std::optional<std::string> quantize;
  std::string base;                       // where a LoRA run's base model has moved to
  std::optional<int64_t> context_length;  // only `eval` takes it
  bool reproducible = false;
  bool json = false;
};

}  // namespace conclave
