#include "core/kernels/gpu/sort.h"

#include "core/util/error.h"

namespace conclave::gpu {

ExpertSort::ExpertSort(const Runner& runner, const Tensor& experts, int64_t expert_count,
                       const Tensor& order)
    : runner_(runner), experts_(experts) {
  const int64_t size = experts.numel();
  if (size + expert_count + tile::tile_rows > INT32_MAX) {
    fail("the experts cannot take ", size, " choices at once");
  }
  const int64_t chunk_size =
      std::max<int64_t>(16, expert_count / 4);  // bounds the counters' memory
  const int64_t chunks = ceil_div(size, chunk_size);
  warps_ = ceil_div(chunks, warp::SortArgs::chunks_per_warp);
  counters_ = experts.new_empty({expert_count * chunks});
  arguments_ = {size,
                chunk_size,
                chunks,
                expert_count,
                pointer<int32_t>(experts),
                pointer<int32_t>(order),
                pointer<int32_t>(counters_)};
  runner.run(warp::SortCount{arguments_}, warps_);
  counters_.cumsum_(0, at::kInt);
}

ExpertSort::Sorted ExpertSort::place(const ExpertBatch& batch, const Tensor& slot_rows) const {
  Sorted sorted{.slots = experts_.new_empty(experts_.sizes()),
                .slot_rows = slot_rows,
                .slot_gates = batch.gates.new_empty({batch.assignments}),
                .ends = experts_.new_empty({arguments_.expert_count})};
  runner_.run(
      warp::SortPlace{arguments_, static_cast<int32_t>(experts_.size(1)),
                      pointer<int32_t>(sorted.slots), static_cast<int32_t>(batch.assignments),
                      pointer<float>(batch.gates), pointer<int32_t>(slot_rows),
                      pointer<float>(sorted.slot_gates), pointer<int32_t>(sorted.ends)},
      warps_);
  return sorted;
}

Tensor ExpertSort::slots() const {
  Tensor slots = experts_.new_empty(experts_.sizes());
  runner_.run(
      warp::SortPlace{arguments_, static_cast<int32_t>(experts_.size(1)), pointer<int32_t>(slots)},
      warps_);
  return slots;
}

Tensor gate_gradients(const Runner& runner, const Tensor& terms, const Tensor& slots) {
  Tensor d_gates = terms.new_empty(slots.sizes());
  runner.run(warp::GateGradients{slots.numel(), terms.size(1), pointer<int32_t>(slots),
                                 pointer<float>(terms), pointer<float>(d_gates)},
             ceil_div(slots.numel(), 32));
  return d_gates;
}

}  // namespace conclave::gpu
