#include "core/model/divergence.h"

#include <ATen/ops/stack.h>

#include "core/kernels/ops/head_spec.h"
#include "core/kernels/ops/token_blocks.h"

namespace conclave {
namespace {

Weight words_of(const Weight& matrix, int64_t first, int64_t count) {
  return {matrix.value.narrow(0, first, count),
          matrix.is_trained() ? matrix.grad.narrow(0, first, count) : Tensor(), matrix.format};
}

// Σ terms·exp(maxima − shift) over the chunks, which cumsum takes in order on any number of
// threads.
Tensor sum_of_chunks(const Tensor& terms, const Tensor& maxima, const Tensor& shift) {
  return maxima.sub(shift).exp_().mul_(terms).cumsum(0)[-1];
}

Tensor log_sum_of_chunks(const Tensor& maxima, const Tensor& sums) {
  const Tensor highest = maxima.amax(0);
  return sum_of_chunks(sums, maxima, highest).log().add_(highest);
}

}  // namespace

HeadResult run_divergence(const Kernels& kernels, const HeadInputs& student,
                          const TokenMatrix& head, const HeadInputs& teacher, const Tensor& scale,
                          Divergence direction) {
  const LogitsKernel& kernel = *kernels.logits;
  const bool is_reverse = direction == Divergence::reverse;
  const int64_t vocabulary = std::min(student.matrix.value.size(0), teacher.matrix.value.size(0));
  const auto logits = [&](const HeadInputs& model, const Weight& words) {
    return kernel.project(model.x, words, model.cap);
  };

  std::vector<Tensor> chunks;
  for_each_block(vocabulary, divergence_chunk, [&](int64_t first, int64_t count) {
    const Tensor ours = logits(student, words_of(student.matrix, first, count));
    const Tensor theirs = logits(teacher, words_of(teacher.matrix, first, count));
    chunks.push_back(is_reverse ? kernel.compare(ours, theirs) : kernel.compare(theirs, ours));
  });
  const std::vector<Tensor> found = at::stack(chunks).to(at::kDouble).unbind(2);
  const Tensor leading = log_sum_of_chunks(found[0], found[1]);
  const Tensor other = log_sum_of_chunks(found[2], found[3]);
  const Tensor mean = sum_of_chunks(found[4], found[0], leading);
  const Tensor terms = at::stack({is_reverse ? leading : other, is_reverse ? other : leading, mean,
                                  scale.to(at::kDouble).expand_as(mean)},
                                 1)
                           .to(at::kFloat);

  const Tensor& x = student.x;
  const auto gradient = [&](const Weight& ours, const Weight& theirs) {
    const Tensor d_logits = logits(student, ours);
    kernel.differentiate(d_logits, logits(teacher, theirs), terms, is_reverse, student.cap);
    return d_logits.to(x.dtype());
  };
  Tensor d_x = x.new_zeros(x.sizes(), at::kFloat);
  for_each_block(vocabulary, divergence_chunk, [&](int64_t first, int64_t count) {
    const Weight words = words_of(student.matrix, first, count);
    kernels.linear->backward(gradient(words, words_of(teacher.matrix, first, count)), x, words, {},
                             d_x);
  });
  if (const Weight& rows = head.rows(); rows.is_trained()) {
    const Weight theirs{.value = teacher.matrix.value.index_select(0, head.tokens()),
                        .format = teacher.matrix.format};
    kernels.linear->add_product(gradient(rows, theirs).t(), x, rows.grad);
  }
  return {mean.sub(leading).add_(other).to(at::kFloat), d_x.to(x.dtype())};
}

}  // namespace conclave
