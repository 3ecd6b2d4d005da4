#pragma once

#include "core/model/layers/gqa_layer.h"
#include "core/model/layers/moe_layer.h"

namespace conclave {

// x += attention(norm(x)); x += moe(norm(x)). A stream of no tokens goes to the MoE layer alone.
class Block {
 public:
  Block(const Config& config, const Parameters& parameters, int64_t layer, const Tensor& rope,
        const Kernels& kernels, SharedDispatcher dispatcher);

  struct Saved {
    Normed attention_input;
    GqaLayer::Saved attention;
    Normed moe_input;
    MoeLayer::Saved moe;
  };

  // The forward pass is `route`, then the MoE layer's `send` and `serve`, then `receive`.
  void route(const ResidualStream& input, const Pass& pass, Saved& tape) const;
  [[nodiscard]] ResidualStream receive(const Pass& pass, Saved& tape) const;

  // The backward pass starts in the MoE layer, with the gradient of the output stream's branch.
  // This ends it: it adds to `d_residual`, and returns the gradient of the input stream's branch.
  [[nodiscard]] Tensor receive_backward(const Tensor& d_residual, const Pass& pass,
                                        Saved& tape) const;

  [[nodiscard]] const MoeLayer& moe() const { return moe_; }

  [[nodiscard]] ResidualStream decode(const ResidualStream& input, int64_t position,
                                      KeyValueCache& cache) const;

 private:
  const Kernels& kernels_;
  int64_t layer_;
  double dropout_;
  float eps_;
  Weight attention_norm_;
  Weight moe_norm_;
  GqaLayer attention_;
  MoeLayer moe_;
};

}  // namespace conclave
