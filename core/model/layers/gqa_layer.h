#pragma once

#include "core/config.h"
#include "core/model/layers/gqa_spec.h"
#include "core/model/layers/layer.h"

namespace conclave {

// RoPE's cosines and sines, [context length, h] fp32. Undefined if the model has learned positions.
Tensor make_rope_table(const ModelConfig& model, at::Device device);

// The QKV projection, causal grouped-query attention, and the output projection.
class GqaLayer final : public AttentionLayer {
 public:
  // `prefix` begins the names of its parameters.
  GqaLayer(const GqaSpec& spec, const std::string& prefix, const LayerContext& context,
           Tensor rope);

  [[nodiscard]] Tensor forward(const Tensor& x, const Batch& batch,
                               std::vector<Tensor>& saved) const override;
  [[nodiscard]] Tensor backward(const Tensor& d_y, const Tensor& x, const Batch& batch,
                                const std::vector<Tensor>& saved) const override;
  // The cache is the keys and the values, each [1, G, context length, h].
  [[nodiscard]] Tensor decode(const Tensor& x, int64_t position,
                              std::vector<Tensor>& cache) const override;
  [[nodiscard]] std::string choose_back_end(int64_t tokens) const override;

 private:
  [[nodiscard]] AttentionSpec kernel_spec(int64_t length) const;

  GqaSpec spec_;
  const Kernels& kernels_;
  bool repeatable_;
  Tensor rope_;
  const Weight& qkv_;
  const Weight& qkv_bias_;
  const Weight& query_norm_;
  const Weight& key_norm_;
  const Weight& output_;
};

}  // namespace conclave
