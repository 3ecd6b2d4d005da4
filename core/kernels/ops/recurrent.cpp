#include "core/kernels/ops/recurrent.h"

#include <ATen/ops/zeros.h>

namespace conclave {

RecurrentState blank_state(const RecurrentShape& shape, const at::TensorOptions& activations) {
  return {at::zeros({shape.taps - 1, shape.channels()}, activations),
          at::zeros({shape.heads, shape.key_dim, shape.value_dim}, activations.dtype(at::kFloat))};
}

}  // namespace conclave
