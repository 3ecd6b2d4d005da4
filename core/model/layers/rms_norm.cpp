#include "core/model/layers/rms_norm.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/ones.h>

#include "core/kernels/ops/token_blocks.h"

namespace conclave {

RmsNorm::RmsNorm(const LayerContext& context, const std::string& name, double eps, bool exists)
    : kernels_(context.kernels),
      weight_(&context.parameters.at_if(exists, name)),
      is_zero_centered_(exists && context.parameters.info(name).is_zero_centered),
      eps_(static_cast<float>(eps)) {}

RmsNorm::RmsNorm(const LayerContext& context, int64_t size, double eps)
    : kernels_(context.kernels),
      ones_(std::make_shared<Weight>(
          Weight{at::ones({size}, at::device(context.parameters.device()).dtype(at::kFloat))})),
      weight_(ones_.get()),
      eps_(static_cast<float>(eps)) {}

Weight RmsNorm::weight() const {
  return is_zero_centered_ ? Weight{weight_->value.add(1), weight_->grad} : *weight_;
}

NormOutput RmsNorm::forward(const ResidualStream& stream, double divisor) const {
  const Tensor gamma = weight().value;
  return kernels_.norm->forward(stream, divisor == 1 ? gamma : gamma.div(divisor), eps_);
}

Tensor RmsNorm::backward(const Tensor& d_output, const NormOutput& normed,
                         const Tensor& d_residual) const {
  return backward_in_blocks(d_output, normed, d_residual, kernels_.token_block);
}

Tensor RmsNorm::backward_in_blocks(const Tensor& d_output, const NormOutput& normed,
                                   const Tensor& d_residual, int64_t block) const {
  const Weight gamma = weight();
  if (block == 0 || d_output.size(0) <= block || !gamma.is_trained())
    return kernels_.norm->backward(d_output, normed, gamma, eps_, d_residual);
  std::vector<Tensor> results;
  for_each_block(d_output.size(0), block, [&](int64_t first, int64_t count) {
    NormOutput own{.residual = normed.residual.narrow(0, first, count), .dropout = normed.dropout};
    own.dropout.random.first_token += first;
    results.push_back(kernels_.norm->backward(d_output.narrow(0, first, count), own, gamma, eps_,
                                              d_residual.narrow(0, first, count)));
  });
  return at::cat(results);
}

Tensor RmsNorm::in_runs(const Tensor& x) const {
  return x.contiguous().view({-1, weight_->value.numel()});
}

Tensor RmsNorm::of(const Tensor& x) const {
  return forward({.branch = in_runs(x)}).output.view(x.sizes());
}

Tensor RmsNorm::gradient_of(const Tensor& x, const Tensor& d_output) const {
  const Tensor wide = in_runs(x.to(at::kFloat));
  return backward_in_blocks(in_runs(d_output), {.residual = wide}, wide.new_zeros(wide.sizes()),
                            kernels_.token_block * (wide.size(0) / x.size(0)))
      .view(x.sizes());
}

}  // namespace conclave
