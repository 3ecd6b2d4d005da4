#include "core/model/lora/adapter_layer.h"

#include "core/model/lora/adapter_spec.h"
#include "core/util/text.h"

namespace conclave {

AdapterLayer::AdapterLayer(const LayerContext& context, const ParameterInfo& matrix)
    : kernels_(context.kernels),
      switch_(context.parameters.adapter_switch()),
      a_(context.parameters.at_if(matrix.has_adapter(), concat(matrix.name, a_suffix))),
      b_(context.parameters.at_if(matrix.has_adapter(), concat(matrix.name, b_suffix))),
      scale_(matrix.adapter_scale.value_or(1)),
      rows_(adapter_rows(matrix)) {}

Tensor AdapterLayer::narrowed(const Tensor& x) const {
  return weights().scaled(kernels_.linear->forward(x, a_, {}));
}

void AdapterLayer::forward(const Tensor& x, const Tensor& y) const {
  if (!a_.defined() || switch_.is_off) return;
  const Tensor narrow = narrowed(x);
  const int64_t rank = b_.value.size(1);
  for (int64_t first = 0, column = 0; const int64_t rows : rows_) {
    kernels_.linear->add_product(narrow.narrow(1, column, rank),
                                 b_.value.narrow(0, first, rows).t(), y.narrow(1, first, rows));
    first += rows;
    column += rank;
  }
}

// The low-rank product costs little, so it is computed again and not saved.
void AdapterLayer::backward(const Tensor& d_y, const Tensor& x, Tensor& d_x) const {
  if (!a_.defined()) return;
  const LinearKernel& linear = *kernels_.linear;
  const Tensor narrow = narrowed(x);
  const Tensor d_narrow = narrow.new_zeros(narrow.sizes());
  const int64_t rank = b_.value.size(1);
  for (int64_t first = 0, column = 0; const int64_t rows : rows_) {
    const Tensor upstream = d_y.narrow(1, first, rows);
    linear.add_product(upstream, b_.value.narrow(0, first, rows), d_narrow.narrow(1, column, rank));
    linear.add_product(upstream.t(), narrow.narrow(1, column, rank),
                       b_.grad.narrow(0, first, rows));
    first += rows;
    column += rank;
  }
  linear.backward(weights().scaled(d_narrow), x, a_, {}, d_x);
}

}  // namespace conclave
