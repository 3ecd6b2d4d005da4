#pragma once

#include "core/model/layers/attention/heads_layer.h"
#include "core/model/layers/attention/latent_spec.h"

namespace conclave {

// Attention whose queries, keys and values are projected up from narrow, normalised latents.
class LatentLayer final : public HeadsLayer {
 public:
  LatentLayer(const LatentSpec& spec, const std::string& prefix, const LayerContext& context,
              std::shared_ptr<RopeTable> rope);

 private:
  [[nodiscard]] Projected project(const Tensor& x) const override;
  [[nodiscard]] Tensor project_backward(const Tensor& d_qkv, const Tensor& x,
                                        const Projected& saved) const override;

  LatentSpec spec_;
  const Weight& query_down_;
  const Weight& query_down_bias_;
  const Weight& query_norm_;
  const Weight& query_;  // from the latent, or without one from the input
  const Weight& kv_down_;
  const Weight& kv_down_bias_;
  const Weight& kv_norm_;
  const Weight& kv_up_;
};

}  // namespace conclave
