#include "core/kernels/ops/rows.h"

#include "core/kernels/warp/lanes.h"

namespace conclave {

Tensor RowsKernel::divide_choices(const Tensor& experts, const Tensor& counts,
                                  const HoldingTable& table) const {
  const auto near = [&](const Tensor& x) { return divides_on_device() ? x : x.cpu(); };
  const Tensor slots = near(sort_choices(experts, table.identity));
  const std::array inputs{near(table.firsts), near(table.destinations), near(counts),
                          near(experts)};
  const auto& [firsts, destinations, counted, chosen] = inputs;
  const Tensor loads = counted.new_empty({table.destination_count});
  const Tensor ends = counted.new_empty(destinations.sizes());
  divide({counts.numel(), loads.numel(), pointer<int32_t>(firsts), pointer<int32_t>(destinations),
          pointer<int64_t>(counted), pointer<int64_t>(loads), pointer<int64_t>(ends)},
         {experts.numel(), pointer<int32_t>(firsts), pointer<int64_t>(ends),
          pointer<int32_t>(chosen), pointer<int32_t>(slots)});
  return slots.to(experts.device());
}

void RowsKernel::divide(const warp::DivideLoads& loads, const warp::ChooseHoldings& choices) const {
  loads(0, warp::SingleLane{});
  for (int64_t i = 0; i * warp::ChooseHoldings::span < choices.size; ++i)
    choices(i, warp::SingleLane{});
}

}  // namespace conclave
