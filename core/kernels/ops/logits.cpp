#include "core/kernels/ops/logits.h"

#include <ATen/ops/stack.h>

#include "core/kernels/reference/formulas.h"

namespace conclave {
namespace {

// Returns [S, 1] int64. The weights are integers, whose running sums do not depend on their order.
Tensor draw_by_rank(const Tensor& logits, const DrawRequest& request) {
  const SamplingOptions& options = request.options;
  const auto [sorted, tokens] = logits.sort(/*stable=*/true, 1, /*descending=*/true);
  const int64_t kept = options.top_k > 0 ? std::min(options.top_k, logits.size(1)) : logits.size(1);
  const Tensor top = sorted.narrow(1, 0, kept).to(at::kDouble);
  const Tensor sums = top.sub(top.narrow(1, 0, 1))
                          .div_(options.temperature)
                          .exp_()
                          .nan_to_num_()
                          .mul_(0x1p38)
                          .to(at::kLong)
                          .cumsum(1)
                          .to(at::kDouble);
  const auto count = [&](const Tensor& holds) { return holds.sum(1, true).clamp_max_(kept - 1); };
  Tensor total = sums.slice(1, -1);
  if (options.top_p < 1) total = sums.gather(1, count(sums.lt(total.mul(options.top_p))));
  return tokens.gather(1, count(sums.le(total.mul(request.uniforms.unsqueeze(1)))));
}

}  // namespace

Tensor LogitsKernel::multiply(const Tensor& x, const Weight& weight) const {
  return x.to(at::kFloat).mm(reference::decoded(weight, x.scalar_type()).value.to(at::kFloat).t());
}

Tensor LogitsKernel::project(const Tensor& x, const Weight& weight, float cap) const {
  const Tensor logits = multiply(x, weight);
  return cap > 0 ? logits.div_(cap).tanh_().mul_(cap) : logits;
}

Tensor LogitsKernel::draw(const Tensor& logits, const DrawRequest& request) const {
  const Tensor rows = logits.index_select(0, request.rows);
  const Tensor allowed = rows.narrow(1, 0, request.choices);
  const Tensor tokens =
      request.options.temperature == 0 ? allowed.argmax(1, true) : draw_by_rank(allowed, request);
  const Tensor is_damaged = allowed.isfinite().all(1, true).logical_not_();
  return at::stack({tokens.masked_fill(is_damaged, -1).to(at::kFloat),
                    rows.log_softmax(1).gather(1, tokens)},
                   1)
      .squeeze(2);
}

Tensor LogitsKernel::compare(const Tensor& a, const Tensor& b) const {
  const Tensor top_a = a.amax(1);
  const Tensor top_b = b.amax(1);
  const Tensor powers = a.sub(top_a.unsqueeze(1)).exp_();
  return at::stack({top_a, powers.sum(1), top_b, b.sub(top_b.unsqueeze(1)).exp_().sum(1),
                    a.sub(b).mul_(powers).sum(1)},
                   1);
}

void LogitsKernel::differentiate(const Tensor& student, const Tensor& teacher, const Tensor& terms,
                                 bool is_reverse, float cap) const {
  const std::vector<Tensor> term = terms.split(1, 1);
  const Tensor shares = student.sub(term[0]).exp_();
  const Tensor gradient = is_reverse ? shares.mul_(student.sub(teacher).sub_(term[2]))
                                     : shares.sub_(teacher.sub(term[1]).exp_());
  if (cap > 0) gradient.mul_(student.div(cap).square_().neg_().add_(1));
  student.copy_(gradient.mul_(term[3]));
}

}  // namespace conclave
