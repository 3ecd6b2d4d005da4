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
  hidden,     // [slots + padding rows, F or 2F]: the up projection's output
  narrow_up,  // with adapters, [the same rows, rank]: scale · x·Aᵀ of each projection
  narrow_down,
};

// Returns all that is saved, with `hidden` and what follows it undefined.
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
  return {sorted.slots,
          rows,
          sorted.slot_gates,
          sorted.ends,
          groups.ends,
          groups.packed_ends,
          groups.packed_indices,
          Tensor(),
          Tensor(),
          Tensor()};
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
    saved[hidden] = project(rows_->gather_sum(batch.rows, saved[slot_rows]), weights.up,
                            weights.up_adapter, groups, saved[narrow_up]);
    biases(weights, saved).add_up(saved[hidden]);
    if (!batch.wants_output && !weights.down_adapter.defined()) return {.saved = saved};
    const Tensor work = batch.rows.new_empty({saved[hidden].size(0), weights.down.columns()});
    runner_->run(warp::Activate{arguments(weights, saved, work)}, batch.assignments);
    if (!batch.wants_output) {
      saved[narrow_down] = narrowed(work, weights.down_adapter, groups);
      return {.saved = saved};
    }
    const Tensor output =
        project(work, weights.down, weights.down_adapter, groups, saved[narrow_down]);
    biases(weights, saved).add_down(output);
    return {results(output, batch, saved), saved};
  }

  ExpertGradients backward(const Tensor& d_output, const ExpertBatch& batch,
                           const std::vector<Tensor>& saved, const ExpertWeights& weights,
                           DeferredProducts* later) const override {
    const Groups groups = groups_of(saved);
    const Tensor d_gates = batch.gates.new_empty({batch.assignments, 1});
    {
      const Tensor upstream = rows_->gather_sum(d_output, saved[slot_rows]);
      const Backward down = input_gradient(upstream, weights.down, weights.down_adapter, groups);
      const Tensor& work = down.d_x;
      runner_->run(warp::ActivateBackward{arguments(weights, saved, work), pointer<float>(d_gates)},
                   batch.assignments);
      add_gradients(upstream, work, saved[narrow_down], down.d_narrow, weights.down,
                    weights.down_adapter, groups, later);
    }
    const Tensor& d_hidden = saved[hidden];
    biases(weights, saved).backward(d_output, d_hidden, d_gates);
    const Backward up = input_gradient(d_hidden, weights.up, weights.up_adapter, groups);
    if (weights.up.is_trained() || weights.up_adapter.defined()) {
      add_gradients(d_hidden, rows_->gather_sum(batch.rows, saved[slot_rows]), saved[narrow_up],
                    up.d_narrow, weights.up, weights.up_adapter, groups, later);
    }
    return {results(up.d_x, batch, saved), gate_gradients(*runner_, d_gates, saved[slots])};
  }

  HostWait host_wait(const ExpertWeights& weights, int64_t assignments) const override {
    return products_.host_wait(weights, assignments);
  }

 private:
  [[nodiscard]] Tensor narrowed(const Tensor& x, const Adapter& adapter,
                                const Groups& groups) const {
    return adapter.scaled(products_.forward(x, adapter.a, groups));
  }

  // These three are one projection of sorted rows, with any adapter as two more grouped products.

  [[nodiscard]] Tensor project(const Tensor& x, const Weight& weight, const Adapter& adapter,
                               const Groups& groups, Tensor& narrow) const {
    Tensor y = products_.forward(x, weight, groups);
    if (!adapter.defined()) return y;
    narrow = narrowed(x, adapter, groups);
    return y.add_(products_.forward(narrow, adapter.b, groups));
  }

  struct Backward {
    Tensor d_x;
    Tensor d_narrow;  // of x·Aᵀ
  };

  [[nodiscard]] Backward input_gradient(const Tensor& d_y, const Weight& weight,
                                        const Adapter& adapter, const Groups& groups) const {
    const Tensor d_x = products_.backward(d_y, weight, groups);
    if (!adapter.defined()) return {d_x};
    const Tensor d_narrow = adapter.scaled(products_.backward(d_y, adapter.b, groups));
    return {d_x.add_(products_.backward(d_narrow, adapter.a, groups)), d_narrow};
  }

  void add_gradients(const Tensor& d_y, const Tensor& x, const Tensor& narrow,
                     const Tensor& d_narrow, const Weight& weight, const Adapter& adapter,
                     const Groups& groups, DeferredProducts* later) const {
    if (weight.is_trained()) {
      now_or_later(later,
                   [=, this, grad = weight.grad] { products_.add_gradient(d_y, x, grad, groups); });
    }
    if (!adapter.defined()) return;
    products_.add_gradient(d_y, narrow, adapter.b.grad, groups);
    products_.add_gradient(d_narrow, x, adapter.a.grad, groups);
  }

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
