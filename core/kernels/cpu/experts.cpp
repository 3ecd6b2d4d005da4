// The CPU experts. Each task runs both projections of one expert. The GEMMs gather their rows while
// packing them, so no sorted copy of the input is made. It saves the up projection's output, and
// any adapters' low-rank products.

#include <numeric>

#include "core/kernels/cpu/expert_terms.h"

namespace conclave::cpu {
namespace {

constexpr int64_t activation_rows = 32;
constexpr int64_t run_rows = 512;
constexpr int64_t most_lookahead_bytes = 256 << 10;  // more would be evicted before its use

// A batch's assignments, sorted by part, then expert, then row. A slot is an index in that order,
// and a group is the slots of one expert in one part.
struct Sorted {
  Sorted(const ExpertBatch& batch, int64_t experts)
      : loads(experts),
        starts(experts * std::max<size_t>(1, batch.parts.size()) + 1),
        rows(batch.assignments),
        gates(batch.assignments),
        slots(batch.experts.new_empty(batch.experts.sizes()).fill_(-1)) {
    const auto* chosen = pointer<int32_t>(batch.experts);
    const auto k = static_cast<int32_t>(batch.experts.size(1));
    // With expert parallelism, -1 entries are unpredictable, so the loop that skips them is
    // branchless.
    struct Choice {
      int32_t row;
      int32_t index;
      int64_t group;
    };
    std::vector<Choice> choices(batch.assignments + 1);
    const std::vector<BatchPart> whole{{batch.rows.size(0), batch.assignments}};
    int32_t row = 0;
    int64_t found = 0;
    for (int64_t first_group = 0;
         const BatchPart& part : batch.parts.empty() ? whole : batch.parts) {
      for (const int64_t end = row + part.rows; row < end; ++row) {
        for (int32_t i = row * k; i < (row + 1) * k; ++i) {
          choices[found] = {row, i, first_group + chosen[i]};
          found += chosen[i] >= 0 ? 1 : 0;
        }
      }
      first_group += experts;
    }
    choices.resize(found);
    for (const Choice& choice : choices) {
      ++loads[chosen[choice.index]];
      ++starts[choice.group];
    }
    std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), int64_t{0});
    std::vector<int64_t> next = starts;
    const auto* gate = pointer<float>(batch.gates);
    auto* slot = pointer<int32_t>(slots);
    for (const auto [source, i, group] : choices) {
      slot[i] = static_cast<int32_t>(next[group]++);
      rows[slot[i]] = source;
      gates[slot[i]] = gate[i];
    }
  }

  // Calls task(expert, slots) for every non-empty group, in chunks of about equal size. When
  // experts have few rows, a thread takes several consecutive ones, so that each can prefetch the
  // next one's weights.
  void for_each_chunk(const std::function<void(int64_t, Range)>& task) const {
    const int64_t experts = std::ssize(loads);
    const int64_t run = std::clamp<int64_t>(run_rows * experts / std::ssize(rows), 1,
                                            ceil_div(experts, 8 * available_threads()));
    std::vector<int64_t> work(ceil_div(experts, run));
    for (int64_t expert = 0; expert < experts; ++expert) work[expert / run] += loads[expert];
    parallel_uneven(work, [&](int64_t i) {
      for (int64_t expert = i * run; expert < std::min(experts, (i + 1) * run); ++expert) {
        for_each_chunk_of(expert, task);
      }
    });
  }

  void for_each_chunk_of(int64_t expert, const std::function<void(int64_t, Range)>& task) const {
    for (size_t group = expert; group + 1 < starts.size(); group += loads.size()) {
      const Range all{starts[group], starts[group + 1]};
      if (all.size() == 0) continue;
      const int64_t size = ceil_div(all.size(), ceil_div(all.size(), most_chunk_rows));
      for (int64_t begin = all.begin; begin < all.end; begin += size) {
        task(expert, {begin, std::min(all.end, begin + size)});
      }
    }
  }

  std::vector<int64_t> loads;   // the number of assignments of each expert
  std::vector<int64_t> starts;  // the first slot of each group, then the total
  std::vector<int32_t> rows;    // the input row of each slot
  std::vector<float> gates;
  Tensor slots;  // [R, k]: the slot of each assignment, or -1
};

// Experts' weights and gradients come from memory, so each GEMM prefetches for the next one.
class Upcoming {
 public:
  explicit Upcoming(const Gemm& gemm) : gemm_(gemm) {}

  [[nodiscard]] PrefetchRange forward(const Weight& weight, int64_t expert) const {
    const Tensor& all = weight.value;
    if (expert >= all.size(0)) return {};
    return gemm_.first_block(of_expert(weight, expert).t(), weight.columns(), all.size(1));
  }

  [[nodiscard]] PrefetchRange backward(const Weight& weight, int64_t expert) const {
    const Tensor& all = weight.value;
    if (expert >= all.size(0)) return {};
    return gemm_.first_block(of_expert(weight, expert), all.size(1), weight.columns());
  }

  // Nothing if it is large: a GEMM then prefetches each tile of its own result.
  [[nodiscard]] static PrefetchRange gradient(const Tensor& all, int64_t expert) {
    if (expert >= all.size(0)) return {};
    const PrefetchRange whole = memory_of(of_expert(all, expert), all.size(1), all.size(2));
    return whole.rows * whole.width <= most_lookahead_bytes ? whole : PrefetchRange{};
  }

 private:
  const Gemm& gemm_;
};

// Returns this thread's scratch matrix, [rows, F], for the activation or its gradient.
Matrix work_matrix(int64_t rows, int64_t width, Type type) {
  thread_local Scratch memory;
  return {memory.reserve(rows * width), type, width};
}

struct Operand {
  Tensor values;
  bool is_by_row;  // in the batch's order, and not by slot

  [[nodiscard]] Matrix of(const Sorted& sorted, Range slots) const {
    return is_by_row ? matrix(values).rows(&sorted.rows[slots.begin])
                     : matrix(values).from(slots.begin);
  }
};

// grad[e] += d_y[e's slots]ᵀ·x[e's slots], in a pass of its own.
void add_weight_gradient(const Gemm& gemm, const Sorted& sorted, const Operand& d_y,
                         const Operand& x, const Tensor& grad) {
  sorted.for_each_chunk([&](int64_t expert, Range slots) {
    gemm.multiply(d_y.of(sorted, slots).t(), x.of(sorted, slots), of_expert(grad, expert),
                  {grad.size(1), grad.size(2), slots.size()}, Write::add,
                  Upcoming::gradient(grad, expert + 1));
  });
}

class Experts final : public ExpertsKernel {
 public:
  Experts(const Routines& simd, std::shared_ptr<const RowsKernel> rows)
      : simd_(simd), rows_(std::move(rows)) {}

  ExpertOutput forward(const ExpertBatch& batch, const ExpertWeights& weights) const override {
    const Gemm gemm{simd_, type_of(batch.rows)};
    const int64_t dim = batch.rows.size(1);
    const int64_t projected = weights.up.value.size(1);
    const int64_t width = weights.down.columns();
    const Sorted sorted(batch, weights.up.value.size(0));
    const Tensor hiddens = batch.rows.new_empty({batch.assignments, projected});
    const Tensor outputs =
        batch.wants_output ? batch.rows.new_empty({batch.assignments, dim}) : Tensor();
    const Tensor narrow_up = ChunkAdapter::allocate(weights.up_adapter, batch.assignments);
    const Tensor narrow_down = ChunkAdapter::allocate(weights.down_adapter, batch.assignments);
    const Upcoming upcoming(gemm);

    sorted.for_each_chunk([&](int64_t expert, Range slots) {
      const int64_t rows = slots.size();
      const Matrix hidden = matrix(hiddens).from(slots.begin);
      const Matrix work = work_matrix(rows, width, gemm.precision);
      const Matrix input = matrix(batch.rows).rows(&sorted.rows[slots.begin]);
      const ChunkAdapter up{gemm, weights.up_adapter, narrow_up, expert, slots};
      const ChunkAdapter down{gemm, weights.down_adapter, narrow_down, expert, slots};
      const PrefetchRange next_expert = upcoming.forward(weights.up, expert + 1);
      // hidden = input · upᵀ, on top of any bias and LoRA term. The last argument only prefetches.
      gemm.multiply(
          input, of_expert(weights.up, expert).t(), hidden, {rows, projected, dim},
          up.start(input, hidden, ChunkBias{gemm, weights.up_bias, expert, rows}.start(hidden)),
          batch.wants_output ? upcoming.forward(weights.down, expert) : next_expert);
      if (!batch.wants_output && !weights.down_adapter.defined()) return;
      // work = gate · activation(hidden), and then output = work · downᵀ.
      parallel_blocks(rows, activation_rows, [&](Range block) {
        simd_.activate({weights.activation, block.size(), width, hidden.from(block.begin),
                        &sorted.gates[slots.begin + block.begin]},
                       work.from(block.begin));
      });
      if (!batch.wants_output) return down.fill_narrow(work);
      const Matrix output = matrix(outputs).from(slots.begin);
      const ChunkBias down_bias{gemm, weights.down_bias, expert, rows, &sorted.gates[slots.begin]};
      gemm.multiply(work, of_expert(weights.down, expert).t(), output, {rows, dim, width},
                    down.start(work, output, down_bias.start(output)), next_expert);
    });
    return {batch.wants_output && batch.parts.empty() ? rows_->gather_sum(outputs, sorted.slots)
                                                      : outputs,
            {hiddens, narrow_up, narrow_down}};
  }

  ExpertGradients backward(const Tensor& d_output, const ExpertBatch& batch,
                           const std::vector<Tensor>& saved, const ExpertWeights& weights,
                           DeferredProducts* later) const override {
    const Gemm gemm{simd_, type_of(batch.rows)};
    const int64_t dim = batch.rows.size(1);
    const int64_t projected = weights.up.value.size(1);
    const int64_t width = weights.down.columns();
    const Sorted sorted(batch, weights.up.value.size(0));
    const Tensor d_inputs = batch.rows.new_empty({batch.assignments, dim});
    const Tensor d_gates = batch.gates.new_empty({batch.assignments, 1});
    const bool defers = later && weights.up.is_trained();
    const Tensor works = defers ? batch.gates.new_empty({batch.assignments, width}) : Tensor();
    const bool adds_gradients = weights.up.is_trained() && !defers;
    const Upcoming upcoming(gemm);

    sorted.for_each_chunk([&](int64_t expert, Range slots) {
      const int64_t rows = slots.size();
      const Matrix input = matrix(batch.rows).rows(&sorted.rows[slots.begin]);
      const Matrix upstream = matrix(d_output).rows(&sorted.rows[slots.begin]);
      const Matrix hidden = matrix(saved[0]).from(slots.begin);
      const Matrix work =
          defers ? matrix(works).from(slots.begin) : work_matrix(rows, width, Type::fp32);
      const ChunkAdapter up{gemm, weights.up_adapter, saved[1], expert, slots};
      const ChunkAdapter down{gemm, weights.down_adapter, saved[2], expert, slots};
      const PrefetchRange up_weight = upcoming.backward(weights.up, expert);
      const PrefetchRange next_expert = upcoming.backward(weights.down, expert + 1);
      gemm.multiply(upstream, of_expert(weights.down, expert), work, {rows, width, dim},
                    down.start_backward(upstream, work),
                    adds_gradients ? Upcoming::gradient(weights.down.grad, expert) : up_weight);
      parallel_blocks(rows, activation_rows, [&](Range block) {
        const int64_t slot = slots.begin + block.begin;
        simd_.activate_backward({weights.activation, block.size(), width, hidden.from(block.begin),
                                 &sorted.gates[slot]},
                                static_cast<float*>(work.from(block.begin).data),
                                pointer<float>(d_gates) + slot);
      });
      // `work` now holds gate · activation, and `hidden` the gradient of the up projection's
      // output.
      const ChunkBias down_bias{gemm, weights.down_bias, expert, rows, &sorted.gates[slots.begin]};
      down_bias.add_gradient(upstream);
      down_bias.add_to_gate_gradients(upstream, pointer<float>(d_gates) + slots.begin);
      ChunkBias{gemm, weights.up_bias, expert, rows}.add_gradient(hidden);
      down.finish_backward(work);
      if (adds_gradients) {
        gemm.multiply(upstream.t(), work, of_expert(weights.down.grad, expert), {dim, width, rows},
                      Write::add, up_weight);
      }
      const Matrix d_input = matrix(d_inputs).from(slots.begin);
      gemm.multiply(hidden, of_expert(weights.up, expert), d_input, {rows, dim, projected},
                    up.start_backward(hidden, d_input),
                    adds_gradients ? Upcoming::gradient(weights.up.grad, expert) : next_expert);
      up.finish_backward(input);
      if (adds_gradients) {
        gemm.multiply(hidden.t(), input, of_expert(weights.up.grad, expert), {projected, dim, rows},
                      Write::add, next_expert);
      }
    });
    if (defers) {
      later->emplace_back([=, inputs = batch.rows, d_hiddens = saved[0]] {
        add_weight_gradient(gemm, sorted, {d_output, true}, {works, false}, weights.down.grad);
        add_weight_gradient(gemm, sorted, {d_hiddens, false}, {inputs, true}, weights.up.grad);
      });
    }
    return {batch.parts.empty() ? rows_->gather_sum(d_inputs, sorted.slots) : d_inputs,
            rows_->gather_sum(d_gates, sorted.slots.view({-1, 1})).view(batch.gates.sizes())};
  }

  HostWait host_wait(const ExpertWeights& /*weights*/, int64_t /*assignments*/) const override {
    return HostWait::none;
  }

 private:
  const Routines& simd_;
  std::shared_ptr<const RowsKernel> rows_;
};

}  // namespace

std::shared_ptr<const ExpertsKernel> make_experts(const Routines& simd,
                                                  std::shared_ptr<const RowsKernel> rows) {
  return std::make_shared<Experts>(simd, std::move(rows));
}

}  // namespace conclave::cpu
