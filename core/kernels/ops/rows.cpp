#include "core/kernels/ops/rows.h"

#include <ATen/ops/stack.h>

namespace conclave {

SendPlan RowsKernel::plan_send(const Tensor& experts, const Tensor& table,
                               int64_t destinations) const {
  const int64_t tokens = experts.size(0);
  const Tensor targets = table.index_select(0, experts.flatten().add(1)).view(experts.sizes()).t();
  // [P, N]: how many of each token's experts each destination has.
  const Tensor visits = targets.new_zeros({destinations + 1, tokens})
                            .scatter_add_(0, targets, targets.new_ones(targets.sizes()))
                            .narrow(0, 0, destinations);
  const Tensor goes = visits.gt(0);
  const int64_t most_rows = tokens * std::min(destinations, experts.size(1));
  return {.counts = at::stack({goes.sum(1), visits.sum(1)}, 1),
          .tokens = goes.nonzero_static(most_rows).narrow(1, 1, 1).to(at::kInt).contiguous(),
          .slots =
              goes.flatten().cumsum(0, at::kInt).view_as(goes).mul_(goes).sub_(1).t().contiguous()};
}

}  // namespace conclave
