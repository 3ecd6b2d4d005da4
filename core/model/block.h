#pragma once

#include "core/model/attention_layer.h"
#include "core/model/moe_layer.h"

namespace conclave {

// x += attention(norm(x)); x += moe(norm(x)). A stream of no tokens goes to the MoE layer alone.
class Block {
 public:
  Block(const Config& config, const Parameters& parameters, int64_t layer, const Tensor& rope,
        const Kernels& kernels, const Dispatcher& dispatcher);

  struct Tape {
    Normed attention_input;
    AttentionLayer::Tape attention;
    Normed moe_input;
    MoeLayer::Tape moe;
  };

  [[nodiscard]] Stream forward(const Stream& input, const Pass& pass, Tape& tape) const;

  // From the gradient of the output stream's branch to that of the input stream's.
  // Adds to `d_residual` on the way.
  [[nodiscard]] Tensor backward(const Tensor& d_branch, const Tensor& d_residual, const Pass& pass,
                                const Tape& tape) const;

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
