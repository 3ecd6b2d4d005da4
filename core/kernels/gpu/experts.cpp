// The GPU experts. Rows are sorted by expert, so that each projection is one grouped GEMM. Only the
// sort order and the up projection's output are saved; the backward pass gathers the input again.

#include "core/kernels/gpu/expert_products.h"
#include "core/kernels/gpu/kernels.h"
#include "core/util/error.h"

namespace conclave::gpu {
namespace {

// Indices into ExpertOutput::saved. A slot is an assignment's index when sorted by expert, then
// row.
enum Saved : std::uint8_t {
  slots,       // [R, k] int32: the slot of each assignment, or -1
  slot_rows,   // [slots + padding rows, 1] int32: the input row of each slot
  slot_gates,  // [slots] fp32
  ends,        // this and the next two are the members of Groups
  packed_ends,
  packed_indices,
  hidden,  // [slots + padding rows, F or 2F]: the up projection's output
  saved_count
};

std::vector<Tensor> sort_by_expert(const Runner& runner, const ExpertBatch& batch, int64_t experts,
                                   bool is_grouped) {
  const int64_t size = batch.experts.numel();
  if (size + experts > INT32_MAX) fail("the experts cannot take ", size, " choices at once");
  const int64_t chunk_size = std::max<int64_t>(16, experts / 4);  // bounds the counters' memory
  const int64_t chunks = ceil_div(size, chunk_size);
  const int64_t warps = ceil_div(chunks, warp::SortArgs::chunks_per_warp);
  const Tensor counters = batch.experts.new_zeros({experts, chunks});
  const warp::SortArgs args{size, chunk_size, chunks, pointer<int32_t>(batch.experts),
                            pointer<int32_t>(counters)};
  runner.run(warp::SortCount{args}, warps);
  counters.view(-1).cumsum_(0, at::kInt);

  std::vector<Tensor> saved(saved_count);
  saved[slots] = batch.experts.new_empty(batch.experts.sizes());
  saved[slot_rows] = batch.experts.new_empty({batch.assignments + (is_grouped ? experts : 0), 1});
  saved[slot_gates] = batch.gates.new_empty({batch.assignments});
  const auto indices = [&](Saved part) { return pointer<int32_t>(saved[part]); };
  if (is_grouped) {
    for (const Saved part : {ends, packed_ends, packed_indices})
      saved[part] = counters.new_empty({experts});
    runner.run(warp::PackGroups{args, experts, indices(ends), indices(packed_ends),
                                indices(packed_indices), indices(slot_rows)},
               experts);
  } else {
    saved[ends] = counters.select(1, -1).contiguous().cpu();  // waits for the device
  }
  runner.run(warp::SortPlace{args, static_cast<int32_t>(batch.experts.size(1)),
                             pointer<float>(batch.gates), indices(slots), indices(slot_rows),
                             pointer<float>(saved[slot_gates])},
             warps);
  return saved;
}

Groups groups_of(const std::vector<Tensor>& saved) {
  return {saved[ends], saved[packed_ends], saved[packed_indices]};
}

class Experts final : public ExpertsKernel {
 public:
  Experts(SharedRunner runner, std::shared_ptr<const RowsKernel> rows)
      : runner_(std::move(runner)), rows_(std::move(rows)), products_(runner_) {}

  ExpertOutput forward(const ExpertBatch& batch, const ExpertWeights& weights) const override {
    std::vector<Tensor> saved =
        sort_by_expert(*runner_, batch, weights.up.value.size(0),
                       host_wait(weights, batch.assignments) == HostWait::none);
    const Groups groups = groups_of(saved);
    saved[hidden] = products_.multiply(rows_->gather_sum(batch.rows, saved[slot_rows]),
                                       weights.up.value.mT(), groups);
    const Tensor work = batch.rows.new_empty({saved[hidden].size(0), weights.down.value.size(2)});
    runner_->run(warp::Activate{arguments(weights, saved, work)}, batch.assignments);
    return {results(products_.multiply(work, weights.down.value.mT(), groups), batch, saved),
            saved};
  }

  ExpertGradients backward(const Tensor& d_output, const ExpertBatch& batch,
                           const std::vector<Tensor>& saved,
                           const ExpertWeights& weights) const override {
    const Groups groups = groups_of(saved);
    const Tensor d_gates = batch.gates.new_empty({batch.assignments, 1});
    {
      const Tensor upstream = rows_->gather_sum(d_output, saved[slot_rows]);
      const Tensor work = products_.multiply(upstream, weights.down.value, groups);
      runner_->run(warp::ActivateBackward{arguments(weights, saved, work), pointer<float>(d_gates)},
                   batch.assignments);
      products_.add_gradient(upstream, work, weights.down.grad, groups);
    }
    const Tensor& d_hidden = saved[hidden];
    products_.add_gradient(d_hidden, rows_->gather_sum(batch.rows, saved[slot_rows]),
                           weights.up.grad, groups);
    return {results(products_.multiply(d_hidden, weights.up.value, groups), batch, saved),
            rows_->gather_sum(d_gates, saved[slots].view({-1, 1})).view(batch.gates.sizes())};
  }

  HostWait host_wait(const ExpertWeights& weights, int64_t assignments) const override {
    return products_.host_wait(weights, assignments);
  }

 private:
  [[nodiscard]] Tensor results(const Tensor& by_slot, const ExpertBatch& batch,
                               const std::vector<Tensor>& saved) const {
    return batch.parts.empty() ? rows_->gather_sum(by_slot, saved[slots])
                               : by_slot.narrow(0, 0, batch.assignments);
  }

  static warp::ActivationArgs arguments(const ExpertWeights& weights,
                                        const std::vector<Tensor>& saved, const Tensor& work) {
    return {weights.activation, work.size(1), pointer<float>(saved[slot_gates]),
            array(saved[hidden]), array(work)};
  }

  SharedRunner runner_;
  std::shared_ptr<const RowsKernel> rows_;
  mutable ExpertProducts products_;
};

}  // namespace

std::shared_ptr<const ExpertsKernel> make_experts(SharedRunner runner,
                                                  std::shared_ptr<const RowsKernel> rows) {
  return std::make_shared<Experts>(std::move(runner), std::move(rows));
}

}  // namespace conclave::gpu
