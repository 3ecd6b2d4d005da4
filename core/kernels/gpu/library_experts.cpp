// The GPU experts on library GEMMs. Rows are sorted by expert and gathered, so that each projection
// is one grouped GEMM. Only the sort and the up projection's output are saved.

#include "core/kernels/gpu/expert_biases.h"
#include "core/kernels/gpu/expert_products.h"
#include "core/kernels/gpu/kernels.h"
#include "core/kernels/gpu/sort.h"

namespace conclave::gpu {
namespace {

// Indices into ExpertOutput::saved.
enum Saved : std::uint8_t {
  slots,  // this and the next three are the members of ExpertSort::Sorted
  slot_rows,
  slot_gates,
  sorted_ends,
  ends,  // this and the next two are the members of Groups
  packed_ends,
  packed_indices,
  hidden,  // [slots + padding rows, F or 2F]: the up projection's output
};

// Returns all that is saved, with `hidden` undefined.
std::vector<Tensor> sort_by_expert(const Runner& runner, const ExpertBatch& batch, int64_t experts,
                                   bool is_grouped) {
  const ExpertSort sort(runner, batch.experts, experts);
  const Tensor rows = batch.experts.new_empty({batch.assignments + (is_grouped ? experts : 0), 1});
  Groups groups;
  if (is_grouped) {
    groups = {.packed_ends = rows.new_empty({experts}),
              .packed_indices = rows.new_empty({experts})};
    runner.run(warp::PackGroups{sort.arguments(), pointer<int32_t>(groups.packed_ends),
                                pointer<int32_t>(groups.packed_indices), pointer<int32_t>(rows)},
               experts);
  }
  const ExpertSort::Sorted sorted = sort.place(batch, rows);
  groups.ends = is_grouped ? sorted.ends : sorted.ends.cpu();  // the copy waits for the device
  return {sorted.slots,          rows,        sorted.slot_gates,
          sorted.ends,           groups.ends, groups.packed_ends,
          groups.packed_indices, Tensor()};
}

Groups groups_of(const std::vector<Tensor>& saved) {
  return {saved[ends], saved[packed_ends], saved[packed_indices]};
}

class LibraryExperts final : public ExpertsKernel {
 public:
  LibraryExperts(SharedRunner runner, std::shared_ptr<const RowsKernel> rows)
      : runner_(std::move(runner)), rows_(std::move(rows)), products_(runner_) {}

  ExpertOutput forward(const ExpertBatch& batch, const ExpertWeights& weights) const override {
    std::vector<Tensor> saved =
        sort_by_expert(*runner_, batch, weights.up.value.size(0),
                       host_wait(weights, batch.assignments) == HostWait::none);
    const Groups groups = groups_of(saved);
    saved[hidden] = products_.multiply(rows_->gather_sum(batch.rows, saved[slot_rows]),
                                       weights.up.value.mT(), groups);
    biases(weights, saved).add_up(saved[hidden]);
    const Tensor work = batch.rows.new_empty({saved[hidden].size(0), weights.down.value.size(2)});
    runner_->run(warp::Activate{arguments(weights, saved, work)}, batch.assignments);
    const Tensor output = products_.multiply(work, weights.down.value.mT(), groups);
    biases(weights, saved).add_down(output);
    return {results(output, batch, saved), saved};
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
    biases(weights, saved).backward(d_output, d_hidden, d_gates);
    products_.add_gradient(d_hidden, rows_->gather_sum(batch.rows, saved[slot_rows]),
                           weights.up.grad, groups);
    return {results(products_.multiply(d_hidden, weights.up.value, groups), batch, saved),
            gate_gradients(*runner_, d_gates, saved[slots])};
  }

  HostWait host_wait(const ExpertWeights& weights, int64_t assignments) const override {
    return products_.host_wait(weights, assignments);
  }

 private:
  [[nodiscard]] ExpertBiases biases(const ExpertWeights& weights,
                                    const std::vector<Tensor>& saved) const {
    return {*runner_,
            *rows_,
            weights,
            {saved[slots], saved[slot_rows], saved[slot_gates], saved[sorted_ends]}};
  }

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

std::shared_ptr<const ExpertsKernel> make_library_experts(SharedRunner runner,
                                                          std::shared_ptr<const RowsKernel> rows) {
  return std::make_shared<LibraryExperts>(std::move(runner), std::move(rows));
}

}  // namespace conclave::gpu
