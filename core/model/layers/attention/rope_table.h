#pragma once

#include "core/config.h"
#include "core/kernels/tensor.h"

namespace conclave {

// RoPE's cosines and sines, which all layers share. Only the positions that have been asked for are
// computed, so a long context costs nothing until it is used.
class RopeTable {
 public:
  RopeTable(const ModelConfig& model, at::Device device);

  // [length or more, d] fp32, or undefined if the model has learned positions.
  [[nodiscard]] Tensor first(int64_t length);

 private:
  std::vector<double> frequencies_;
  double magnitude_;
  at::Device device_;
  Tensor table_;
};

}  // namespace conclave
