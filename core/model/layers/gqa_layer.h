#pragma once

#include "core/kernels/kernels.h"
#include "core/model/parameters.h"

namespace conclave {

// One layer's keys and values for the tokens generated so far.
struct KeyValueCache {
  Tensor keys;  // [1, G, context length, h]; allocated on first use
  Tensor values;
};

// [context length, h] fp32, or undefined if the model has learned positions.
Tensor make_rope_table(const ModelConfig& model, at::Device device);

class GqaLayer {
 public:
  GqaLayer(const ModelConfig& model, const Parameters& parameters, const std::string& prefix,
           const Tensor& rope, const Kernels& kernels);

  struct Saved {
    Tensor qkv;
    Attended attended;
  };

  // x is [N, D], in sequences of `length`.
  [[nodiscard]] Tensor forward(const Tensor& x, int64_t length, Saved& tape) const;
  [[nodiscard]] Tensor backward(const Tensor& d_y, const Tensor& x, int64_t length,
                                const Saved& tape) const;

  // Continues one sequence, whose first `position` tokens are in the cache.
  [[nodiscard]] Tensor decode(const Tensor& x, int64_t position, KeyValueCache& cache) const;

 private:
  [[nodiscard]] AttentionSpec spec_for(int64_t length) const;

  const Kernels& kernels_;
  Weight qkv_;
  Weight qkv_bias_;
  Weight output_;
  AttentionSpec spec_;  // for a full context
};

}  // namespace conclave
