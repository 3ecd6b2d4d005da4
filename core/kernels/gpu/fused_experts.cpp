// The GPU experts on our tiled products. Outside those, only the sort and the two combines touch
// memory. It saves the sort and the up projection's output, and never waits for the device.

#include "core/kernels/gpu/expert_biases.h"
#include "core/kernels/gpu/kernels.h"
#include "core/kernels/gpu/sort.h"
#include "core/kernels/support/deferral.h"

namespace conclave::gpu {
namespace {

// Indices into ExpertOutput::saved: the members of ExpertSort::Sorted, then `hidden`.
namespace fused {
enum Saved : std::uint8_t { slots, slot_rows, slot_gates, ends, hidden };
}  // namespace fused

bool suits(const ExpertWeights& weights) {
  const Tensor& down = weights.down.value;
  return !weights.up_adapter.defined() && down.scalar_type() == at::kBFloat16 &&
         suits_cutlass(down.size(1)) && suits_cutlass(down.size(2));
}

// The arguments of one batch's products.
class Products {
 public:
  Products(const ExpertWeights& weights, const std::vector<Tensor>& saved)
      : weights_(weights),
        saved_(saved),
        groups_{pointer<int32_t>(saved[fused::ends]),
                static_cast<int32_t>(saved[fused::ends].numel()),
                static_cast<int32_t>(saved[fused::slot_gates].numel())} {}

  // `by_row` is in the batch's order, and is gathered. `work` is [slots, F].
  [[nodiscard]] tile::ActivatedProduct activated(const Tensor& by_row, const Weight& weight,
                                                 const Tensor& work) const {
    return {rows(by_row, gather(), weight, work), weights_.activation,
            pointer<float>(saved_[fused::slot_gates]), bf16(saved_[fused::hidden]), bf16(work)};
  }

  template <class Project>
  [[nodiscard]] Project projected(const Tensor& by_slot, const Weight& weight,
                                  const Tensor& result) const {
    return {rows(by_slot, nullptr, weight, result), bf16(result)};
  }

  // Weight gradients multiply one operand that is sorted by one that is gathered.
  [[nodiscard]] tile::WeightGradient of_up(const Tensor& x) const {
    return {groups_, side(saved_[fused::hidden], nullptr), side(x, gather()),
            gradient_of(weights_.up.grad)};
  }

  [[nodiscard]] tile::WeightGradient of_down(const Tensor& d_output, const Tensor& work) const {
    return {groups_, side(d_output, gather()), side(work, nullptr),
            gradient_of(weights_.down.grad)};
  }

 private:
  [[nodiscard]] const int32_t* gather() const { return pointer<int32_t>(saved_[fused::slot_rows]); }

  [[nodiscard]] tile::RowProduct rows(const Tensor& input, const int32_t* indices,
                                      const Weight& weight, const Tensor& result) const {
    return {groups_,
            bf16(input),
            indices,
            bf16(weight.value),
            static_cast<int32_t>(input.size(1)),
            static_cast<int32_t>(result.size(1))};
  }

  static tile::WeightGradient::Side side(const Tensor& matrix, const int32_t* indices) {
    return {bf16(matrix), indices, static_cast<int32_t>(matrix.size(1))};
  }

  const ExpertWeights& weights_;
  const std::vector<Tensor>& saved_;
  tile::Groups groups_;
};

class FusedExperts final : public ExpertsKernel {
 public:
  FusedExperts(SharedRunner runner, std::shared_ptr<const RowsKernel> rows,
               std::shared_ptr<const ExpertsKernel> library)
      : runner_(std::move(runner)), rows_(std::move(rows)), library_(std::move(library)) {}

  ExpertOutput forward(const ExpertBatch& batch, const ExpertWeights& weights) const override {
    if (!suits(weights)) return library_->forward(batch, weights);
    const ExpertSort::Sorted sorted =
        ExpertSort(*runner_, batch.experts, weights.up.value.size(0))
            .place(batch, batch.experts.new_empty({batch.assignments, 1}));
    const std::vector saved{sorted.slots, sorted.slot_rows, sorted.slot_gates, sorted.ends,
                            by_slot(batch, weights.up.value.size(1))};
    const Products products(weights, saved);
    Tensor work = by_slot(batch, weights.down.value.size(2));
    runner_->run(
        tile::Up{products.activated(batch.rows, weights.up, work), bf16(weights.up_bias.value)});
    if (!batch.wants_output) return {.saved = saved};
    const Tensor output = by_slot(batch, batch.rows.size(1));
    auto down = products.projected<tile::Down>(work, weights.down, output);
    down.bias = bf16(weights.down_bias.value);
    down.gates = pointer<float>(sorted.slot_gates);
    runner_->run(down);
    work.reset();
    return {combined(output, batch, saved), saved};
  }

  ExpertGradients backward(const Tensor& d_output, const ExpertBatch& batch,
                           const std::vector<Tensor>& saved,
                           const ExpertWeights& weights) const override {
    if (!suits(weights)) return library_->backward(d_output, batch, saved, weights);
    const Products products(weights, saved);
    const int64_t width = weights.down.value.size(2);
    const Tensor d_gate_terms = runner_->new_output(
        d_output, {batch.assignments, ceil_div(width, tile::tile_columns)}, at::kFloat);
    {
      const Tensor work = by_slot(batch, width);
      runner_->run(tile::DownBackward{products.activated(d_output, weights.down, work),
                                      pointer<float>(d_gate_terms)});
      if (weights.down.is_trained())
        add_gradient(products.of_down(d_output, work), saved, {d_output, work});
    }
    // `hidden` now holds its gradient.
    if (weights.up.is_trained()) add_gradient(products.of_up(batch.rows), saved, {batch.rows});
    ExpertBiases{*runner_,
                 *rows_,
                 weights,
                 {saved[fused::slots], saved[fused::slot_rows], saved[fused::slot_gates],
                  saved[fused::ends]}}
        .backward(d_output, saved[fused::hidden], d_gate_terms);
    const Tensor d_rows = by_slot(batch, batch.rows.size(1));
    runner_->run(products.projected<tile::UpBackward>(saved[fused::hidden], weights.up, d_rows));
    return {combined(d_rows, batch, saved),
            gate_gradients(*runner_, d_gate_terms, saved[fused::slots])};
  }

  HostWait host_wait(const ExpertWeights& weights, int64_t assignments) const override {
    return suits(weights) ? HostWait::none : library_->host_wait(weights, assignments);
  }

 private:
  // `product` points into `saved` and `operands`, which are kept until it has been queued.
  void add_gradient(const tile::WeightGradient& product, const std::vector<Tensor>& saved,
                    const std::vector<Tensor>& operands) const {
    Deferral::now_or_later(
        [this, product, kept = std::pair(saved, operands)] { runner_->run(product); });
  }

  [[nodiscard]] Tensor by_slot(const ExpertBatch& batch, int64_t width) const {
    return runner_->new_output(batch.rows, {batch.assignments, width}, at::kBFloat16);
  }

  [[nodiscard]] Tensor combined(const Tensor& results, const ExpertBatch& batch,
                                const std::vector<Tensor>& saved) const {
    return batch.parts.empty() ? rows_->gather_sum(results, saved[fused::slots]) : results;
  }

  SharedRunner runner_;
  std::shared_ptr<const RowsKernel> rows_;
  std::shared_ptr<const ExpertsKernel> library_;
};

}  // namespace

std::shared_ptr<const ExpertsKernel> make_fused_experts(
    SharedRunner runner, std::shared_ptr<const RowsKernel> rows,
    std::shared_ptr<const ExpertsKernel> library) {
  return std::make_shared<FusedExperts>(std::move(runner), std::move(rows), std::move(library));
}

}  // namespace conclave::gpu
