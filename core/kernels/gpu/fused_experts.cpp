// The GPU experts on our tiled products. Outside those, only the sort and the two combines touch
// memory. It saves the sort, the up projection's output and any adapters' narrow activations, and
// never waits for the device.

#include <ATen/ops/constant_pad_nd.h>

#include "core/kernels/gpu/expert_biases.h"
#include "core/kernels/gpu/kernels.h"
#include "core/kernels/gpu/sort.h"

namespace conclave::gpu {
namespace {

// Indices into ExpertOutput::saved.
namespace fused {
enum Saved : std::uint8_t {
  slots,  // this and the next three are the members of ExpertSort::Sorted
  slot_rows,
  slot_gates,
  ends,
  hidden,
  narrow_up,  // with adapters, scale · x·Aᵀ of each projection
  narrow_down,
};
}  // namespace fused

// Quantised matrices are loaded in whole, aligned pieces of 16 bytes.
bool suits(const ExpertWeights& weights, at::ScalarType compute_type = at::kBFloat16) {
  return std::ranges::all_of(std::array{&weights.up, &weights.down}, [&](const Weight* weight) {
    const Tensor& stack = weight->value;
    if (!weight->format)
      return stack.scalar_type() == at::kBFloat16 && suits_cutlass(stack.size(2));
    return compute_type == at::kBFloat16 && stack.size(1) * stack.size(2) % 16 == 0;
  });
}

int32_t rank_of(const Adapter& adapter) { return static_cast<int32_t>(adapter.a.value.size(1)); }

// A copy only if the rank is not a multiple of 8.
Tensor padded_b(const Adapter& adapter) {
  const int64_t padding = tile::padded(rank_of(adapter)) - rank_of(adapter);
  return padding == 0 ? adapter.b.value : at::constant_pad_nd(adapter.b.value, {0, padding});
}

// An adapter's part in one product, with the tensors that it points into. It is empty without one.
struct ThinOperands {
  Tensor narrow;  // [slots, padded rank]
  Tensor weights;
  int32_t rank = 0;

  [[nodiscard]] tile::AdapterTerm term() const { return {bf16(narrow), bf16(weights), rank}; }
};

// One batch's products, on what its forward pass saves.
class Products {
 public:
  Products(const Runner& runner, const ExpertWeights& weights, const std::vector<Tensor>& saved)
      : runner_(runner),
        weights_(weights),
        saved_(saved),
        groups_{pointer<int32_t>(saved[fused::ends]),
                static_cast<int32_t>(saved[fused::ends].numel()),
                static_cast<int32_t>(saved[fused::slot_gates].numel())} {}

  // A matrix in the batch's order, which is gathered as it is loaded.
  [[nodiscard]] tile::SlotRows by_row(const Tensor& matrix) const {
    return {bf16(matrix), pointer<int32_t>(saved_[fused::slot_rows]),
            static_cast<int32_t>(matrix.size(1))};
  }

  [[nodiscard]] static tile::SlotRows by_slot(const Tensor& matrix) {
    return {bf16(matrix), nullptr, static_cast<int32_t>(matrix.size(1))};
  }

  [[nodiscard]] Tensor new_rows(int64_t width) const {
    return runner_.new_output(saved_[fused::ends], {groups_.slots, width}, at::kBFloat16);
  }

  // `work` is [slots, F].
  [[nodiscard]] tile::ActivatedProduct activated(const tile::SlotRows& input, const Weight& weight,
                                                 const ThinOperands& thin,
                                                 const Tensor& work) const {
    return {rows(input, weight.value, work.size(1), thin.term()), weights_.activation,
            pointer<float>(saved_[fused::slot_gates]), bf16(saved_[fused::hidden]), bf16(work)};
  }

  template <class Project>
  [[nodiscard]] Project projected(const tile::SlotRows& input, const Weight& weight,
                                  const ThinOperands& thin, const Tensor& result) const {
    return {rows(input, weight.value, result.size(1), thin.term()), bf16(result)};
  }

  // `weight` is the product's B.
  template <class Product>
  void run(const Weight& weight, const Product& product) const {
    if (!weight.format) return runner_.run(product);
    if (reinterpret_cast<uintptr_t>(product.weights) % 16 != 0)
      throw std::logic_error("quantised experts must start at a multiple of 16 bytes");
    runner_.run(tile::Decoding<Product>{product, *weight.format});
  }

  // Computes scale · x·Aᵀ, which goes on through B.
  [[nodiscard]] ThinOperands forward_through(const Adapter& adapter,
                                             const tile::SlotRows& x) const {
    if (!adapter.defined()) return {};
    return {narrowed<tile::Down>(x, adapter.a.value, adapter), padded_b(adapter), rank_of(adapter)};
  }

  // Computes scale · d_y·B, which goes on through A.
  [[nodiscard]] ThinOperands backward_through(const Adapter& adapter,
                                              const tile::SlotRows& d_y) const {
    if (!adapter.defined()) return {};
    return {narrowed<tile::UpBackward>(d_y, padded_b(adapter), adapter), adapter.a.value,
            rank_of(adapter)};
  }

  // Unless the weight is frozen. `operands` are kept until the product has been queued.
  void add_gradient(const Weight& weight, const tile::SlotRows& d_y, const tile::SlotRows& x,
                    const std::vector<Tensor>& operands, DeferredProducts* later) const {
    if (!weight.is_trained()) return;
    const tile::WeightGradient product{groups_, d_y, x, gradient_of(weight.grad)};
    now_or_later(later, [&runner = runner_, product, kept = std::pair(saved_, operands)] {
      runner.run(product);
    });
  }

  void add_gradients(const Adapter& adapter, const tile::SlotRows& d_y, const tile::SlotRows& x,
                     const Tensor& narrow, const Tensor& d_narrow) const {
    if (!adapter.defined()) return;
    const int32_t rank = rank_of(adapter);
    runner_.run(tile::WeightGradient{
        groups_, {bf16(d_narrow), nullptr, rank}, x, gradient_of(adapter.a.grad)});
    runner_.run(tile::TransposedGradient{
        groups_, {bf16(narrow), nullptr, rank}, d_y, gradient_of(adapter.b.grad)});
  }

 private:
  [[nodiscard]] tile::RowProduct rows(const tile::SlotRows& input, const Tensor& matrices,
                                      int64_t out, const tile::AdapterTerm& adapter) const {
    return {groups_,      input.rows,
            input.gather, static_cast<const tile::Bf16*>(matrices.data_ptr()),
            input.width,  static_cast<int32_t>(out),
            adapter};
  }

  template <class Project>
  [[nodiscard]] Tensor narrowed(const tile::SlotRows& input, const Tensor& matrices,
                                const Adapter& adapter) const {
    Tensor narrow = new_rows(tile::padded(rank_of(adapter)));
    Project product{rows(input, matrices, rank_of(adapter), {}), bf16(narrow)};
    product.scale = adapter.scale;
    runner_.run(product);
    return narrow;
  }

  const Runner& runner_;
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
    if (!suits(weights, batch.rows.scalar_type())) return library_->forward(batch, weights);
    const ExpertSort::Sorted sorted =
        ExpertSort(*runner_, batch.experts, weights.up.value.size(0))
            .place(batch, batch.experts.new_empty({batch.assignments, 1}));
    std::vector saved{sorted.slots, sorted.slot_rows, sorted.slot_gates, sorted.ends};
    saved.resize(fused::narrow_down + 1);
    const Products products(*runner_, weights, saved);

    const tile::SlotRows x = products.by_row(batch.rows);
    const ThinOperands of_up = products.forward_through(weights.up_adapter, x);
    saved[fused::hidden] = products.new_rows(weights.up.value.size(1));
    Tensor work = products.new_rows(weights.down.columns());
    products.run(weights.up, tile::Up{products.activated(x, weights.up, of_up, work),
                                      bf16(weights.up_bias.value)});
    const tile::SlotRows activated = Products::by_slot(work);
    const ThinOperands of_down = products.forward_through(weights.down_adapter, activated);
    saved[fused::narrow_up] = of_up.narrow;
    saved[fused::narrow_down] = of_down.narrow;
    if (!batch.wants_output) return {.saved = saved};

    const Tensor output = products.new_rows(x.width);
    auto down = products.projected<tile::Down>(activated, weights.down, of_down, output);
    down.bias = bf16(weights.down_bias.value);
    down.gates = pointer<float>(sorted.slot_gates);
    products.run(weights.down, down);
    work.reset();
    return {combined(output, batch, saved), saved};
  }

  ExpertGradients backward(const Tensor& d_output, const ExpertBatch& batch,
                           const std::vector<Tensor>& saved, const ExpertWeights& weights,
                           DeferredProducts* later) const override {
    if (!suits(weights, d_output.scalar_type()))
      return library_->backward(d_output, batch, saved, weights, later);
    const Products products(*runner_, weights, saved);
    const int64_t width = weights.down.columns();
    const Tensor d_gate_terms = runner_->new_output(
        d_output, {batch.assignments, ceil_div(width, tile::tile_columns)}, at::kFloat);
    {
      const tile::SlotRows d_y = products.by_row(d_output);
      const ThinOperands thin = products.backward_through(weights.down_adapter, d_y);
      const Tensor work = products.new_rows(width);
      products.run(weights.down,
                   tile::DownBackward{products.activated(d_y, weights.down, thin, work),
                                      pointer<float>(d_gate_terms)});
      products.add_gradient(weights.down, d_y, Products::by_slot(work), {d_output, work}, later);
      products.add_gradients(weights.down_adapter, d_y, Products::by_slot(work),
                             saved[fused::narrow_down], thin.narrow);
    }
    // `hidden` now holds its gradient.
    const tile::SlotRows d_hidden = Products::by_slot(saved[fused::hidden]);
    const tile::SlotRows x = products.by_row(batch.rows);
    const ThinOperands thin = products.backward_through(weights.up_adapter, d_hidden);
    products.add_gradient(weights.up, d_hidden, x, {batch.rows}, later);
    products.add_gradients(weights.up_adapter, d_hidden, x, saved[fused::narrow_up], thin.narrow);
    ExpertBiases{*runner_,
                 *rows_,
                 weights,
                 {saved[fused::slots], saved[fused::slot_rows], saved[fused::slot_gates],
                  saved[fused::ends]}}
        .backward(d_output, saved[fused::hidden], d_gate_terms);
    const Tensor d_rows = products.new_rows(x.width);
    products.run(weights.up,
                 products.projected<tile::UpBackward>(d_hidden, weights.up, thin, d_rows));
    return {combined(d_rows, batch, saved),
            gate_gradients(*runner_, d_gate_terms, saved[fused::slots])};
  }

  HostWait host_wait(const ExpertWeights& weights, int64_t assignments) const override {
    return suits(weights) ? HostWait::none : library_->host_wait(weights, assignments);
  }

 private:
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
