#pragma once

#include <vector>

#include "core/kernels/ops/router_spec.h"
#include "core/kernels/support/gradients.h"

namespace conclave {

struct Routing {
  Tensor experts;  // [N, k] int32, best first; ties go to the lower index
  Tensor gates;    // [N, k] fp32
  Tensor counts;   // [E] int64
  Tensor losses;   // [3] fp32: the balance loss and the z-loss, unweighted, and the mean entropy
  std::vector<Tensor> saved;
};

// Top-k selection from fp32 logits. docs/model.md has the formulas.
class RouterKernel {
 public:
  virtual ~RouterKernel() = default;

  [[nodiscard]] virtual Routing forward(const Tensor& logits, const RouterSpec& spec) const = 0;

  // The logits' gradient, through the gates and through the two weighted losses.
  [[nodiscard]] virtual Tensor backward(const Tensor& d_gates, const Tensor& logits,
                                        const Routing& routing, const RouterSpec& spec) const = 0;

  // Adds the routing's losses, in multiples of `loss_unit`, and its counts to two fp64 totals.
  virtual void add_to_totals(const Routing& routing, const Tensor& losses,
                             const Tensor& counts) const {
    losses.add_(in_units(routing.losses, loss_unit));
    counts.add_(routing.counts);
  }
};

}  // namespace conclave
