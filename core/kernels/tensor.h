#pragma once

// Shapes in comments: N tokens, D model width, V vocabulary, E experts, k experts per token,
// F expert width, H query heads, G key-value heads, h head size, T sequence length.
// Tensors are contiguous. "Compute type" is fp32 or bf16, as train.precision says.

#include <ATen/core/Tensor.h>

#include "core/elements/element_type.h"

namespace conclave {

using at::Tensor;

// A parameter and its gradient. Layers pass a matrix on whole, and only kernels look inside it.
// Backward passes add to `grad`. Whatever the type of `value` it is fp32, or for the tuned kernels
// it may be an exact sum (exact_sum.h). A frozen weight has none, and that work is skipped.
struct Weight {
  Tensor value;
  Tensor grad;
  // A frozen matrix, or a stack of them, may be quantised. `value` is then uint8, and its last
  // dimension is the bytes of a row's blocks (elements/blocks.h), which start at any address that
  // suits a block. It acts as its decoded values, to within their rounding to the compute type.
  std::optional<ElementType> format;

  [[nodiscard]] bool defined() const { return value.defined(); }
  [[nodiscard]] bool is_trained() const { return grad.defined(); }
  [[nodiscard]] Weight frozen() const { return {.value = value, .format = format}; }
  // The elements in a row.
  [[nodiscard]] int64_t columns() const {
    return format ? elements_in(*format, value.size(-1)) : value.size(-1);
  }
  // With a first dimension of size 1.
  [[nodiscard]] Weight stacked() const {
    return {defined() ? value.unsqueeze(0) : value, is_trained() ? grad.unsqueeze(0) : grad,
            format};
  }
};

// LoRA's change to a matrix W, or to each of a stack of them: W + scale·B·A, which is never formed.
struct Adapter {
  Weight a;  // [..., rank, in]
  Weight b;  // [..., out, rank]
  float scale = 1;

  [[nodiscard]] bool defined() const { return a.defined(); }
  [[nodiscard]] Adapter stacked() const { return {a.stacked(), b.stacked(), scale}; }
  // In place.
  [[nodiscard]] Tensor scaled(const Tensor& x) const { return scale == 1 ? x : x.mul_(scale); }
};

// The tensor's data, or null if it is undefined.
template <class Element>
Element* pointer(const Tensor& tensor) {
  return tensor.defined() ? tensor.data_ptr<Element>() : nullptr;
}

// An uninitialised tensor on the device of `neighbour`.
inline Tensor allocate(const Tensor& neighbour, at::IntArrayRef shape, at::ScalarType type) {
  return neighbour.new_empty(shape, neighbour.options().dtype(type));
}

}  // namespace conclave
