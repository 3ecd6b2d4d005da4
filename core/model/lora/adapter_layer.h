#pragma once

#include "core/model/layers/layer.h"

namespace conclave {

// What LoRA adds to the product of one matrix, or of a stack of them. It never reads that matrix.
// For a matrix with no adapter it does nothing.
class AdapterLayer {
 public:
  AdapterLayer(const LayerContext& context, const ParameterInfo& matrix);

  // For a kernel that fuses the adapter with its matrix.
  [[nodiscard]] Adapter weights() const {
    return switch_.is_off ? Adapter{} : Adapter{a_, b_, scale_};
  }

  // These two are for a single matrix, whose own passes have given `y` and `d_x`. They add to
  // those.
  void forward(const Tensor& x, const Tensor& y) const;
  void backward(const Tensor& d_y, const Tensor& x, Tensor& d_x) const;

 private:
  // scale · x·Aᵀ, [N, adapters · rank].
  [[nodiscard]] Tensor narrowed(const Tensor& x) const;

  const Kernels& kernels_;
  const AdapterSwitch& switch_;
  const Weight& a_;
  const Weight& b_;
  float scale_;
  std::vector<int64_t> rows_;  // as adapter_rows() gives them
};

}  // namespace conclave
