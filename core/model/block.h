#pragma once

#include "core/model/layers/gqa_layer.h"
#include "core/model/layers/moe_layer.h"

namespace conclave {

// x += attention(norm(x)); x += moe(norm(x)). A stream of no tokens goes to the MoE layer alone.
class Block {
 public:
  Block(const Config& config, const Parameters& parameters, int64_t layer, const Tensor& rope,
        const Kernels& kernels, SharedDispatcher dispatcher);

  struct Tape {
    Normed attention_input;
    AttentionLayer::Tape attention;
    Normed moe_input;
    MoeLayer::Tape moe;
  };

  // The forward pass is `route`, then the MoE layer's `send` and `serve`, then `receive`.
  void route(const Stream& input, const Pass& pass, Tape& tape) const;
  [[nodiscard]] Stream receive(const Pass& pass, Tape& tape) const;

  // The backward pass starts in the MoE layer, with the gradient of the output stream's branch.
  // This ends it: it adds to `d_residual`, and returns the gradient of the input stream's branch.
  [[nodiscard]] Tensor receive_backward(const Tensor& d_residual, const Pass& pass,
                                        Tape& tape) const;

  [[nodiscard]] const MoeLayer& moe() const { return moe_; }

  [[nodiscard]] Stream extend(const Stream& input, int64_t position, KeyValueCache& cache) const;

 private:
  const Kernels& kernels_;
  int64_t layer_;
  double dropout_;
  float eps_;
  Weight attention_norm_;
  Weight moe_norm_;
  AttentionLayer attention_;
  MoeLayer moe_;
};

}  // namespace conclave
