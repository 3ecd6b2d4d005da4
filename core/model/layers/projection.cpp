#include "core/model/layers/projection.h"

#include "core/kernels/support/deferral.h"
#include "core/model/lora/adapter_spec.h"
#include "core/util/text.h"

namespace conclave {

AdapterWeights::AdapterWeights(const LayerContext& context, const std::string& name,
                               LoraTarget target, bool has_matrix)
    : a_(context.parameters.at_if(has_matrix && context.lora.adapts(target),
                                  concat(name, a_suffix))),
      b_(context.parameters.at_if(has_matrix && context.lora.adapts(target),
                                  concat(name, b_suffix))),
      scale_(context.lora.scale()) {}

Projection::Projection(const LayerContext& context, const std::string& name, Options options)
    : kernels_(context.kernels),
      weight_(context.parameters.at_if(options.exists, name)),
      bias_(context.parameters.at_if(options.exists && options.has_bias, name + "_bias")),
      adapter_(context, name, LoraTarget::attention, options.exists),
      adapter_rows_(std::move(options.adapter_rows)) {
  if (options.exists && adapter_rows_.empty()) adapter_rows_ = {weight_.value.size(0)};
}

void Projection::for_each_adapter(
    const std::function<void(int64_t, int64_t, int64_t)>& task) const {
  const int64_t rank = adapter_.get().b.value.size(1);
  for (int64_t first = 0, column = 0; const int64_t rows : adapter_rows_) {
    task(first, rows, column);
    first += rows;
    column += rank;
  }
}

Tensor Projection::narrowed(const Tensor& x) const {
  const Adapter adapter = adapter_.get();
  return adapter.scaled(kernels_.linear->forward(x, adapter.a.value, {}));
}

Tensor Projection::forward(const Tensor& x) const {
  Tensor y = kernels_.linear->forward(x, weight_.value, bias_.value);
  const Tensor b = adapter_.get().b.value;
  if (!b.defined()) return y;
  const Tensor narrow = narrowed(x);
  for_each_adapter([&](int64_t first, int64_t rows, int64_t column) {
    kernels_.linear->add_product(narrow.narrow(1, column, b.size(1)), b.narrow(0, first, rows).t(),
                                 y.narrow(1, first, rows));
  });
  return y;
}

// The low-rank product costs little, so it is computed again and not saved.
void Projection::backward(const Tensor& d_y, const Tensor& x, Tensor& d_x) const {
  const LinearKernel& linear = *kernels_.linear;
  if (Deferral::is_active() && weight_.is_trained()) {
    linear.backward(d_y, x, {weight_.value}, bias_, d_x);
    Deferral::now_or_later(
        [&linear, d_y, x, grad = weight_.grad] { linear.add_product(d_y.t(), x, grad); });
  } else {
    linear.backward(d_y, x, weight_, bias_, d_x);
  }
  const Adapter adapter = adapter_.get();
  if (!adapter.defined()) return;
  const Tensor narrow = narrowed(x);
  const Tensor d_narrow = narrow.new_zeros(narrow.sizes());
  const int64_t rank = adapter.b.value.size(1);
  for_each_adapter([&](int64_t first, int64_t rows, int64_t column) {
    const Tensor upstream = d_y.narrow(1, first, rows);
    linear.add_product(upstream, adapter.b.value.narrow(0, first, rows),
                       d_narrow.narrow(1, column, rank));
    linear.add_product(upstream.t(), narrow.narrow(1, column, rank),
                       adapter.b.grad.narrow(0, first, rows));
  });
  linear.backward(adapter.scaled(d_narrow), x, adapter.a, {}, d_x);
}

}  // namespace conclave
