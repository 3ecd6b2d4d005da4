#pragma once

#include "core/kernels/gpu/sort.h"
#include "core/kernels/ops/rows.h"

namespace conclave::gpu {

// The experts' biases in one sorted batch, for both routes. Without biases it does nothing.
struct ExpertBiases {
  const Runner& runner;
  const RowsKernel& rows;
  const ExpertWeights& weights;
  ExpertSort::Sorted sorted;

  // Each takes a projection's output, by slot.
  void add_up(const Tensor& hidden) const;
  void add_down(const Tensor& output) const;

  // Adds to both biases' gradients, and to `d_gate_terms`, [slots, any]. `d_output` is in the
  // batch's order, and `d_hidden` is by slot.
  void backward(const Tensor& d_output, const Tensor& d_hidden, const Tensor& d_gate_terms) const;

 private:
  [[nodiscard]] warp::ExpertBiasArgs arguments(const Tensor& matrix) const;
  void add_gradient(const warp::ExpertBiasArgs& upstream, const Weight& bias) const;
};

}  // namespace conclave::gpu
