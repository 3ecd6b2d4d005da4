#include "core/kernels/gpu/expert_biases.h"

#include <ATen/ops/arange.h>

#include "core/kernels/gpu/kernels.h"

namespace conclave::gpu {

warp::ExpertBiasArgs ExpertBiases::arguments(const Tensor& matrix) const {
  return {sorted.ends.numel(), matrix.size(1), pointer<int32_t>(sorted.ends), nullptr, nullptr,
          array(matrix)};
}

void ExpertBiases::add_up(const Tensor& hidden) const {
  if (!weights.up_bias.defined()) return;
  runner.run(warp::AddExpertBias{arguments(hidden), array(weights.up_bias.value)},
             sorted.slot_gates.numel());
}

void ExpertBiases::add_down(const Tensor& output) const {
  if (!weights.down_bias.defined()) return;
  warp::AddExpertBias add{arguments(output), array(weights.down_bias.value)};
  add.gates = pointer<float>(sorted.slot_gates);
  runner.run(add, sorted.slot_gates.numel());
}

void ExpertBiases::backward(const Tensor& d_output, const Tensor& d_hidden,
                            const Tensor& d_gate_terms) const {
  if (!weights.up_bias.defined()) return;
  warp::ExpertBiasArgs upstream = arguments(d_output);
  upstream.gates = pointer<float>(sorted.slot_gates);
  upstream.gather = pointer<int32_t>(sorted.slot_rows);
  runner.run(warp::BiasToGateGradient{upstream, array(weights.down_bias.value),
                                      d_gate_terms.size(1), pointer<float>(d_gate_terms)},
             sorted.slot_gates.numel());
  if (!weights.up_bias.is_trained()) return;
  add_gradient(upstream, weights.down_bias);
  add_gradient(arguments(d_hidden), weights.up_bias);
}

// The order of the sums does not depend on how many experts the rank holds.
void ExpertBiases::add_gradient(const warp::ExpertBiasArgs& upstream, const Weight& bias) const {
  const int64_t pieces = upstream.experts * warp::ExpertBiasSums::pieces;
  const Tensor sums = allocate(bias.value, {pieces, upstream.width}, at::kFloat);
  runner.run(warp::ExpertBiasSums{upstream, array(sums)},
             pieces * ceil_div(upstream.width, warp::column_span));
  const Tensor by_expert = at::arange(pieces, sorted.ends.options()).view({upstream.experts, -1});
  add_to_gradient(runner, rows.gather_sum(sums, by_expert), bias.grad);
}

}  // namespace conclave::gpu
