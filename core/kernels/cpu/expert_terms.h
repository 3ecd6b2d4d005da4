#pragma once

// What biases and LoRA adapters add to the CPU experts' projections.

#include "core/kernels/cpu/kernels.h"

namespace conclave::cpu {

constexpr int64_t most_chunk_rows = 2048;  // bounds a task's working memory

inline Matrix of_expert(const Tensor& weights, int64_t expert) {
  return matrix(weights).from(expert * weights.size(1));
}

inline Matrix of_expert(const Weight& weights, int64_t expert) {
  return matrix(weights).from(expert * weights.value.size(1));
}

// One expert's bias in a chunk of slots. It acts as a product of depth 1 with a factor for each
// slot.
struct ChunkBias {
  const Gemm& gemm;
  const Weight& bias;
  int64_t expert;
  int64_t rows;
  const float* gates = nullptr;  // null for factors of 1

  // Fills `out` with the bias, if there is one, and returns how the projection must then write.
  [[nodiscard]] Write start(const Matrix& out) const {
    if (!bias.defined()) return Write::replace;
    gemm.multiply(factors(), matrix(bias.value).from(expert), out, {rows, bias.value.size(1), 1});
    return Write::add;
  }

  // `d_out` is the gradient of what the bias was added to.
  void add_gradient(const Matrix& d_out) const {
    if (!bias.is_trained()) return;
    gemm.multiply(factors().t(), d_out, matrix(bias.grad).from(expert),
                  {1, bias.value.size(1), rows}, Write::add);
  }

  void add_to_gate_gradients(const Matrix& d_out, float* d_gates) const {
    if (!bias.defined()) return;
    gemm.multiply(d_out, matrix(bias.value).from(expert).t(), dense(d_gates, 1),
                  {rows, 1, bias.value.size(1)}, Write::add);
  }

  [[nodiscard]] Matrix factors() const {
    static const std::vector<float> ones(most_chunk_rows, 1);
    return dense(const_cast<float*>(gates ? gates : ones.data()), 1);
  }
};

// One expert's adapter in a chunk of slots. `narrow` has scale · x·Aᵀ for every slot.
struct ChunkAdapter {
  const Gemm& gemm;
  const Adapter& adapter;
  const Tensor& narrow;
  int64_t expert;
  Range slots;

  static Tensor allocate(const Adapter& adapter, int64_t slots) {
    return adapter.defined() ? adapter.a.value.new_empty({slots, adapter.a.value.size(1)})
                             : Tensor();
  }

  void fill_narrow(const Matrix& x) const {
    scaled_product(x, of_expert(adapter.a.value, expert).t(), matrix(narrow).from(slots.begin),
                   inputs());
  }

  // Writes the update to `out` in the way given, and returns how the projection must then write.
  [[nodiscard]] Write start(const Matrix& x, const Matrix& out, Write write) const {
    if (!adapter.defined()) return write;
    fill_narrow(x);
    gemm.multiply(matrix(narrow).from(slots.begin), of_expert(adapter.b.value, expert).t(), out,
                  {slots.size(), outputs(), rank()}, write);
    return Write::add;
  }

  // Adds to B's gradient, and overwrites `narrow` with the gradient of x·Aᵀ. Writes the adapter's
  // term of x's gradient, and returns how the projection must then write.
  [[nodiscard]] Write start_backward(const Matrix& d_out, const Matrix& d_x) const {
    if (!adapter.defined()) return Write::replace;
    const Matrix own = matrix(narrow).from(slots.begin);
    gemm.multiply(d_out.t(), own, of_expert(adapter.b.grad, expert),
                  {outputs(), rank(), slots.size()}, Write::add);
    scaled_product(d_out, of_expert(adapter.b.value, expert), own, outputs());
    gemm.multiply(own, of_expert(adapter.a.value, expert), d_x, {slots.size(), inputs(), rank()});
    return Write::add;
  }

  void finish_backward(const Matrix& x) const {
    if (!adapter.defined()) return;
    gemm.multiply(matrix(narrow).from(slots.begin).t(), x, of_expert(adapter.a.grad, expert),
                  {rank(), inputs(), slots.size()}, Write::add);
  }

 private:
  [[nodiscard]] int64_t rank() const { return adapter.a.value.size(1); }
  [[nodiscard]] int64_t inputs() const { return adapter.a.value.size(2); }
  [[nodiscard]] int64_t outputs() const { return adapter.b.value.size(1); }

  void scaled_product(const Matrix& left, const Matrix& right, const Matrix& out,
                      int64_t depth) const {
    gemm.multiply(left, right, out, {slots.size(), rank(), depth});
    if (adapter.scale != 1)
      gemm.simd.scale(out.data, out.type, slots.size() * rank(), adapter.scale);
  }
};

}  // namespace conclave::cpu
