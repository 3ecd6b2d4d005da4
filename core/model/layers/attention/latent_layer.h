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
  Projection query_down_;
  const Weight& query_norm_;
  Projection query_;  // from the latent, or without one from the input
  Projection kv_down_;
  const Weight& kv_norm_;
  Projection kv_up_;
};

}  // namespace conclave
