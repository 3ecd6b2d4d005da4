#pragma once

#include "core/model/layers/attention/gqa_spec.h"
#include "core/model/layers/attention/heads_layer.h"

namespace conclave {

// Attention whose queries, keys and values are one projection of the input.
class GqaLayer final : public HeadsLayer {
 public:
  GqaLayer(const GqaSpec& spec, const std::string& prefix, const LayerContext& context,
           std::shared_ptr<RopeTable> rope);

 private:
  [[nodiscard]] Projected project(const Tensor& x) const override;
  [[nodiscard]] Tensor project_backward(const Tensor& d_qkv, const Tensor& x,
                                        const Projected& saved) const override;
  [[nodiscard]] AttentionSpec kernel_spec(int64_t length) const override;

  GqaSpec spec_;
  Projection qkv_;
  const Weight& query_norm_;
  const Weight& key_norm_;
};

}  // namespace conclave
