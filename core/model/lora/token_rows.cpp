#include "core/model/lora/token_rows.h"

#include <ATen/ops/tensor.h>

#include "core/model/lora/adapter_spec.h"
#include "core/util/text.h"

namespace conclave {

TokenMatrix::TokenMatrix(const LayerContext& context, const std::string& name, bool exists)
    : kernels_(context.kernels),
      switch_(context.parameters.adapter_switch()),
      base_rows_(context.parameters.adapter_switch().base_rows[name]),
      matrix_(context.parameters.at_if(exists, name)),
      rows_(context.parameters.at_if(exists && !context.parameters.info(name).trained_rows.empty(),
                                     concat(name, rows_suffix))) {
  if (!rows_.defined()) return;
  tokens_ = at::tensor(context.parameters.info(name).trained_rows, at::kLong)
                .to(context.parameters.device());
}

const Weight& TokenMatrix::weight() const {
  if (!tokens_.defined()) return matrix_;
  if (!base_rows_.defined()) base_rows_ = matrix_.value.index_select(0, tokens_);
  matrix_.value.index_copy_(0, tokens_, switch_.is_off ? base_rows_ : rows_.value);
  return matrix_;
}

void TokenMatrix::add_embedding_gradient(const Tensor& d_embedded, const Tensor& inputs) const {
  if (matrix_.is_trained()) kernels_.rows->scatter_add(d_embedded, inputs, matrix_.grad);
  if (!rows_.is_trained()) return;
  kernels_.linear->add_product(matches(inputs).to(d_embedded.dtype()).t(), d_embedded, rows_.grad);
}

// A token's probability is the target's, exp(-loss), times exp(its logit - the target's). This is
// in fp64, so that ATen's vector and scalar loops round to the same value.
void TokenMatrix::add_head_gradient(const Tensor& x, const Tensor& targets, const Tensor& scale,
                                    const Tensor& losses, float cap) const {
  if (!rows_.is_trained()) return;
  const Tensor of_targets = kernels_.rows->gather_sum(matrix_.value, targets.unsqueeze(1));
  const auto capped = [&](const Tensor& z) { return cap > 0 ? z.div_(cap).tanh_().mul_(cap) : z; };
  const Tensor target_logits = capped(of_targets.to(at::kDouble).mul_(x).sum(1, true));
  const Tensor logits =
      capped(kernels_.linear->forward(x, {rows_.value.to(at::kFloat)}, {}).to(at::kDouble));
  const Tensor is_target = matches(targets);
  const Tensor d_logits = logits.sub(target_logits)
                              .masked_fill_(is_target, 0)
                              .sub_(losses.unsqueeze(1))
                              .exp_()
                              .sub_(is_target.to(at::kDouble))
                              .mul_(scale.view({-1, 1}));
  if (cap > 0) d_logits.mul_(logits.div_(cap).square_().neg_().add_(1));
  kernels_.linear->add_product(d_logits.to(at::kFloat).to(x.dtype()).t(), x, rows_.grad);
}

}  // namespace conclave
