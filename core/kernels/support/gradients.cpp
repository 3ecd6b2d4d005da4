#include "core/kernels/support/gradients.h"

#include <cmath>

namespace conclave {

Tensor in_units(const Tensor& values, double unit) {
  return values.to(at::kDouble).add(rounder(unit)).sub_(rounder(unit));
}

void add_to_gradient(const Tensor& grad, const std::function<void(const Tensor&)>& add) {
  if (!is_exact(grad)) return add(grad);
  const Tensor contribution = grad.new_zeros(grad.sizes(), at::kFloat);
  add(contribution);
  grad.add_(in_units(contribution, exact_unit));
  grad.masked_fill_(grad.abs().ge(exact_limit), NAN);
}

Tensor exact_squares(const Tensor& grad) {
  Tensor sums = grad.new_empty({square_units.size()});
  const Tensor rest = grad.to(at::kFloat).to(at::kDouble).square_();
  for (int64_t level = 0; level < sums.numel(); ++level) {
    const Tensor piece = in_units(rest, square_units[level]);
    sums[level].copy_(piece.sum());
    rest.sub_(piece);
  }
  return sums;
}

}  // namespace conclave
