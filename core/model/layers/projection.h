#pragma once

#include "core/model/layers/layer.h"

namespace conclave {

// A matrix's LoRA adapter, whose weights are undefined if it has none.
class AdapterWeights {
 public:
  // `name` is the matrix's.
  AdapterWeights(const LayerContext& context, const std::string& name, LoraTarget target,
                 bool has_matrix = true);

  [[nodiscard]] Adapter get() const { return {a_, b_, scale_}; }

 private:
  const Weight& a_;
  const Weight& b_;
  float scale_;
};

// One of attention's linear layers, with any bias and adapter.
class Projection {
 public:
  struct Options {
    bool exists = true;
    bool has_bias = false;
    std::vector<int64_t> adapter_rows;  // as adapter_rows() gives them, if there are several
  };

  // The bias is named `name` + "_bias".
  Projection(const LayerContext& context, const std::string& name, Options options);

  [[nodiscard]] Tensor forward(const Tensor& x) const;
  // Adds to `d_x`, or creates it.
  void backward(const Tensor& d_y, const Tensor& x, Tensor& d_x) const;

  [[nodiscard]] const Tensor& matrix() const { return weight_.value; }

 private:
  // Calls task(first row, rows, first column of the low-rank product) for each of the adapters.
  void for_each_adapter(const std::function<void(int64_t, int64_t, int64_t)>& task) const;
  // scale · x·Aᵀ, [N, adapters · rank].
  [[nodiscard]] Tensor narrowed(const Tensor& x) const;

  const Kernels& kernels_;
  const Weight& weight_;
  const Weight& bias_;
  AdapterWeights adapter_;
  std::vector<int64_t> adapter_rows_;
};

}  // namespace conclave
