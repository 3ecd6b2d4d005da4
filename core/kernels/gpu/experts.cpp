// Rows are sorted by expert, so that each projection is one grouped product. Only the order and the
// first projection are saved; the backward pass gathers the input again.

#include <ATen/ops/_grouped_mm.h>

#include "core/kernels/gpu/kernels.h"
#include "core/kernels/gradients.h"

namespace conclave::gpu {
namespace {

// A slot is a place in the order by expert, then by row.
enum Saved : std::uint8_t {
  slots,       // [R, k] int32, or -1
  slot_rows,   // [slots, 1] int32
  slot_gates,  // [slots] fp32
  ends,    // [E] int32: one past each expert's last slot; on the host unless products are grouped
  hidden,  // [slots, F or 2F]
};

std::vector<Tensor> sort_by_expert(const Runner& runner, const ExpertBatch& batch,
                                   int64_t experts) {
  const int64_t size = batch.experts.numel();
  const int64_t chunk_size = std::max<int64_t>(16, experts / 4);  // bounds the counters' memory
  const int64_t chunks = ceil_div(size, chunk_size);
  const int64_t warps = ceil_div(chunks, warp::SortArgs::chunks_per_warp);
  const Tensor counters = batch.experts.new_zeros({experts, chunks});
  const warp::SortArgs args{size, chunk_size, chunks, pointer<int32_t>(batch.experts),
                            pointer<int32_t>(counters)};
  runner.run(warp::SortCount{args}, warps);
  counters.view(-1).cumsum_(0, at::kInt);
  std::vector<Tensor> sorted{batch.experts.new_empty(batch.experts.sizes()),
                             batch.experts.new_empty({batch.assignments, 1}),
                             batch.gates.new_empty({batch.assignments}),
                             batch.experts.new_empty({experts}).copy_(counters.select(1, -1))};
  runner.run(
      warp::SortPlace{args, static_cast<int32_t>(batch.experts.size(1)),
                      pointer<float>(batch.gates), pointer<int32_t>(sorted[slots]),
                      pointer<int32_t>(sorted[slot_rows]), pointer<float>(sorted[slot_gates])},
      warps);
  return sorted;
}

// Products of sorted rows with each one's expert: one launch, or else one for each expert.
struct Groups {
  const Runner& runner;
  Tensor ends;
  bool at_once;

  // [slots, in] by [E, in, out].
  [[nodiscard]] Tensor times(const Tensor& rows, const Tensor& weights) const {
    if (at_once) return at::_grouped_mm(rows, weights, ends);
    Tensor result = rows.new_empty({rows.size(0), weights.size(2)});
    for_each([&](int64_t expert, int64_t begin, int64_t end) {
      runner.multiply(rows.slice(0, begin, end), weights[expert], result.slice(0, begin, end),
                      false);
    });
    return result;
  }

  // grad[e] += d_y[e's slots]ᵀ·x[e's slots].
  void add_gradient(const Tensor& d_y, const Tensor& x, const Tensor& grad) const {
    add_to_gradient(grad, [&](const Tensor& sum) { add_products(d_y, x, sum); });
  }

  void add_products(const Tensor& d_y, const Tensor& x, const Tensor& grad) const {
    if (at_once) {
      const Tensor addend = at::_grouped_mm(d_y.t(), x, ends);
      const int64_t size = grad.size(1) * grad.size(2);
      runner.run(warp::AddGroups{size, pointer<int32_t>(ends), array(addend), array(grad)},
                 grad.size(0) * ceil_div(size, warp::AddGroups::span));
      return;
    }
    for_each([&](int64_t expert, int64_t begin, int64_t end) {
      runner.multiply(d_y.slice(0, begin, end).t(), x.slice(0, begin, end), grad[expert], true);
    });
  }

  void for_each(const std::function<void(int64_t, int64_t, int64_t)>& task) const {
    const auto* end = pointer<int32_t>(ends);
    for (int64_t expert = 0, begin = 0; expert < ends.numel(); begin = end[expert++]) {
      if (end[expert] > begin) task(expert, begin, end[expert]);
    }
  }
};

class Experts final : public ExpertsKernel {
 public:
  Experts(SharedRunner runner, std::shared_ptr<const RowsKernel> rows)
      : runner_(std::move(runner)), rows_(std::move(rows)) {}

  ExpertOutput forward(const ExpertBatch& batch, const ExpertWeights& weights) const override {
    std::vector<Tensor> saved = sort_by_expert(*runner_, batch, weights.up.value.size(0));
    if (waits_for_device(weights)) saved[ends] = saved[ends].cpu();
    const Groups groups{*runner_, saved[ends], !waits_for_device(weights)};
    saved.push_back(
        groups.times(rows_->collect(batch.rows, saved[slot_rows]), weights.up.value.mT()));
    const Tensor work = batch.rows.new_empty({batch.assignments, weights.down.value.size(2)});
    runner_->run(warp::Activate{arguments(weights, saved, work)}, batch.assignments);
    return {results(groups.times(work, weights.down.value.mT()), batch, saved), saved};
  }

  ExpertGradients backward(const Tensor& d_output, const ExpertBatch& batch,
                           const std::vector<Tensor>& saved,
                           const ExpertWeights& weights) const override {
    const Groups groups{*runner_, saved[ends], !waits_for_device(weights)};
    const Tensor d_gates = batch.gates.new_empty({batch.assignments, 1});
    {
      const Tensor upstream = rows_->collect(d_output, saved[slot_rows]);
      const Tensor work = groups.times(upstream, weights.down.value);
      runner_->run(warp::ActivateBackward{arguments(weights, saved, work), pointer<float>(d_gates)},
                   batch.assignments);
      groups.add_gradient(upstream, work, weights.down.grad);
    }
    const Tensor& d_hidden = saved[hidden];
    groups.add_gradient(d_hidden, rows_->collect(batch.rows, saved[slot_rows]), weights.up.grad);
    return {results(groups.times(d_hidden, weights.up.value), batch, saved),
            rows_->collect(d_gates, saved[slots].view({-1, 1})).view(batch.gates.sizes())};
  }

  // The grouped product takes bf16 rows that are multiples of 16 bytes, in under 1,024 groups.
  bool waits_for_device(const ExpertWeights& weights) const override {
    const Tensor& down = weights.down.value;
    return !runner_->has_grouped_product() || down.scalar_type() != at::kBFloat16 ||
           down.size(0) >= 1024 || down.size(1) % 8 != 0 || down.size(2) % 8 != 0;
  }

 private:
  [[nodiscard]] Tensor results(const Tensor& by_slot, const ExpertBatch& batch,
                               const std::vector<Tensor>& saved) const {
    return batch.parts.empty() ? rows_->collect(by_slot, saved[slots]) : by_slot;
  }

  static warp::ActivationArgs arguments(const ExpertWeights& weights,
                                        const std::vector<Tensor>& saved, const Tensor& work) {
    return {weights.activation, work.size(1), pointer<float>(saved[slot_gates]),
            array(saved[hidden]), array(work)};
  }

  SharedRunner runner_;
  std::shared_ptr<const RowsKernel> rows_;
};

}  // namespace

std::shared_ptr<const ExpertsKernel> make_experts(SharedRunner runner,
                                                  std::shared_ptr<const RowsKernel> rows) {
  return std::make_shared<Experts>(std::move(runner), std::move(rows));
}

}  // namespace conclave::gpu
