#pragma once

#include "core/model/lora/adapter_layer.h"

namespace conclave {

// A linear layer, with any bias and adapter.
class Projection {
 public:
  // The bias is named `name` + "_bias".
  Projection(const LayerContext& context, const std::string& name, bool has_bias = false);

  [[nodiscard]] Tensor forward(const Tensor& x) const;
  // Adds to `d_x`, or creates it.
  void backward(const Tensor& d_y, const Tensor& x, Tensor& d_x, DeferredProducts* later) const;

 private:
  const Kernels& kernels_;
  const Weight& weight_;
  const Weight& bias_;
  AdapterLayer adapter_;
};

}  // namespace conclave
