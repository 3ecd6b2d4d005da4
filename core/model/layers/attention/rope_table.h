#pragma once

#include <map>

#include "core/kernels/tensor.h"
#include "core/model/layers/attention/rope_spec.h"

namespace conclave {

// RoPE's cosines and sines, which layers with the same spec share. Only the positions that have
// been asked for are computed, so a long context costs nothing until it is used.
class RopeTables {
 public:
  explicit RopeTables(at::Device device) : device_(device) {}

  // [length or more, d] fp32, or undefined if the spec has no frequencies.
  [[nodiscard]] Tensor first(const RopeSpec& spec, int64_t length);

 private:
  at::Device device_;
  std::map<RopeSpec, Tensor> tables_;
};

}  // namespace conclave
