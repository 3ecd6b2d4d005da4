#include "core/kernels/ops/recurrent.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>

namespace conclave {

Tensor RecurrentKernel::step(const Tensor& projected, const RecurrentCall& call,
                             const std::vector<RecurrentState>& states,
                             const Device& /*device*/) const {
  std::vector<Tensor> rows = projected.split(1);
  for (size_t i = 0; i < rows.size(); ++i) rows[i] = extend(rows[i], call, states[i]);
  return at::cat(rows);
}

RecurrentState blank_state(const RecurrentShape& shape, const at::TensorOptions& activations) {
  return {at::zeros({shape.taps - 1, shape.channels()}, activations),
          at::zeros({shape.heads, shape.key_dim, shape.value_dim}, activations.dtype(at::kFloat))};
}

}  // namespace conclave
