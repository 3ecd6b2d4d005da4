#pragma once

#include <functional>
#include <vector>

#include "core/kernels/ops/router_spec.h"
#include "core/kernels/support/gradients.h"
#include "core/util/error.h"

namespace conclave {

struct Routing {
  Tensor experts;  // [N, k] int32, best first; ties go to the lower index
  Tensor gates;    // [N, k] fp32
  Tensor counts;   // [E] int64
  Tensor losses;   // [3] fp32: the balance loss and the z-loss, unweighted, and the mean entropy
  std::vector<Tensor> saved;
  Tensor counts_before;  // [E] int64: those of the earlier shares, if the tokens are shared
};

// How the router's statistics are summed over a micro-batch's tokens, exactly.
struct RouterShare {
  int64_t token_block = 0;  // as in token_blocks.h
  int64_t index = 0;
  // Stacks a tensor with those of the other shares, in order. It is null if there are none.
  std::function<Tensor(const Tensor&)> gather;
};

// Top-k selection from fp32 logits. docs/model.md has the formulas.
class RouterKernel {
 public:
  virtual ~RouterKernel() = default;

  [[nodiscard]] virtual Routing forward(const Tensor& logits, const RouterSpec& spec) const = 0;

  // Likewise for one share of the tokens, which may be empty. The counts are its own. The losses
  // are the whole micro-batch's in the first share, and zero in the others.
  [[nodiscard]] virtual Routing forward_share(const Tensor& /*logits*/, const RouterSpec& /*spec*/,
                                              const RouterShare& /*share*/) const {
    reject("parallel.context needs the tuned kernels, which do not start on this GPU");
  }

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
