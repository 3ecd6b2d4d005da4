#include "core/model/head_layer.h"

#include <ATen/ops/cat.h>

#include "core/kernels/ops/token_blocks.h"
#include "core/kernels/support/trace.h"
#include "core/model/divergence.h"
#include "core/model/token_share.h"

namespace conclave {
namespace {

// `weights` may be undefined, or a scalar that all targets share.
Tensor part_of(const Tensor& weights, int64_t first, int64_t count) {
  return stride_of_scale(weights) == 0 ? weights : weights.narrow(0, first, count);
}

// Those that have no targets may be undefined.
Tensor joined(std::vector<Tensor> parts) {
  std::erase_if(parts, [](const Tensor& part) { return !part.defined(); });
  return parts.empty() ? Tensor() : parts.size() == 1 ? parts[0] : at::cat(parts);
}

}  // namespace

HeadLayer::HeadLayer(const ModelSpec& spec, const LayerContext& context, const ModelPart& part)
    : kernels_(context.kernels),
      vocabulary_(spec.model.vocab_size),
      logits_divisor_(spec.model.logits_divisor),
      logit_cap_(static_cast<float>(spec.model.logit_cap)),
      lent_share_(part.lent_head),
      norm_(context, "final_norm", spec.model.norm_eps, part.has_head),
      matrix_(context, spec.head_name(),
              part.has_head || part.helps_with_head() ||
                  (part.has_embedding() && spec.model.tie_embeddings)) {}

// Blocks of tokens are lent whole, and what rounding leaves over is made up in later micro-batches.
int64_t HeadLayer::lent_targets(const Batch& batch, int64_t index) const {
  const int64_t block = kernels_.token_block;
  if (block == 0) return std::llround(lent_share_ * static_cast<double>(batch.targets.numel()));
  const int64_t tokens = batch.inputs.numel();
  const auto lent_before = [&](int64_t batches) {
    return std::llround(lent_share_ * static_cast<double>(batches * ceil_div(tokens, block)));
  };
  return batch.targets_before(
      std::min<int64_t>(tokens, (lent_before(index + 1) - lent_before(index)) * block));
}

HeadLayer::Saved HeadLayer::start(const ResidualStream& stream, const Batch& batch, int64_t lent,
                                  const Objective& objective, const Totals& totals) const {
  Saved saved{.normed = {.output = stream.branch}};
  if (stream.branch.size(0) == 0 && !batch.share) return saved;
  const TraceRange range(Phase::head);
  if (stream.branch.size(0) > 0) saved.normed = norm_.forward(stream, divisor(batch));
  const Tensor x = with_targets(saved.normed.output, batch);
  const Weighting weighting = weigh(x, batch, objective);
  totals.add_metrics(weighting.metrics);
  const auto take = [&](int64_t first, int64_t count) {
    return count == 0 ? Targets{}
                      : Targets{first,
                                x.narrow(0, first, count),
                                part_of(weighting.weights, first, count),
                                {},
                                weighting.divergence};
  };
  saved.lent = take(0, lent);
  saved.kept = take(lent, x.size(0) - lent);
  return saved;
}

// The objective sees the whole micro-batch, whoever holds its tokens.
Weighting HeadLayer::weigh(const Tensor& x, const Batch& batch, const Objective& objective) const {
  const TokenShare* share = batch.share.get();
  Weighting weighting = objective.weigh(share ? share->whole : batch, [&] {
    const Tensor own =
        x.size(0) > 0 ? project({.x = x}, batch).losses.neg_() : allocate(x, {0}, at::kFloat);
    return share ? share->of_all_targets(own) : own;
  });
  if (!share) return weighting;
  if (weighting.weights.dim() > 0) weighting.weights = share->of_own_targets(weighting.weights);
  for (Tensor& metric : weighting.metrics) metric = share->of_own_targets(metric);
  return weighting;
}

void HeadLayer::run(Targets& targets, const Batch& batch) const {
  if (!targets.x.defined()) return;
  const TraceRange range(Phase::head);
  targets.result = project(targets, batch);
  targets.x.reset();
}

HeadResult HeadLayer::project(const Targets& targets, const Batch& batch) const {
  const Weight& matrix = matrix_.weight();
  std::vector<Tensor> losses;
  std::vector<Tensor> gradients;
  for_each_block(batch.inputs.numel(), kernels_.token_block, [&](int64_t token, int64_t tokens) {
    const int64_t first = std::max(batch.targets_before(token), targets.first);
    const int64_t count =
        std::min(batch.targets_before(token + tokens), targets.first + targets.x.size(0)) - first;
    if (count <= 0) return;
    const Tensor x = targets.x.narrow(0, first - targets.first, count);
    const Tensor wanted = batch.targets.flatten().narrow(0, first, count);
    const Tensor weights = part_of(targets.weights, first - targets.first, count);
    HeadResult result;
    if (targets.divergence) {
      HeadInputs teacher = batch.teacher;
      teacher.x = teacher.x.narrow(0, first, count);
      result = run_divergence(kernels_, {x, matrix, cap(batch)}, matrix_, teacher, weights,
                              *targets.divergence);
    } else {
      result = kernels_.head->run(x, matrix, wanted, weights, cap(batch));
      if (weights.defined())
        matrix_.add_head_gradient(x, wanted, weights, result.losses, cap(batch));
    }
    losses.push_back(result.losses);
    gradients.push_back(result.d_x);
  });
  return {joined(losses), joined(gradients)};
}

Tensor HeadLayer::finish(const Saved& saved, const Batch& batch, const Totals& totals,
                         Tensor& d_residual) const {
  const NormOutput& normed = saved.normed;
  if (normed.output.size(0) == 0) return normed.output;  // the gradient has no rows either
  const TraceRange range(Phase::head);
  Tensor d_x = joined({saved.lent.result.d_x, saved.kept.result.d_x});
  if (d_x.defined()) {
    const Tensor losses = joined({saved.lent.result.losses, saved.kept.result.losses});
    totals.add_losses(losses);
    if (batch.losses.defined()) batch.losses.copy_(losses);
    if (batch.target_slots.defined()) d_x = kernels_.rows->gather_sum(d_x, batch.target_slots);
    if (divisor(batch) != 1) d_x.div_(divisor(batch));
  } else {
    d_x = normed.output.new_zeros(normed.output.sizes());
  }
  d_residual = normed.residual.new_zeros(normed.residual.sizes());
  return norm_.backward(d_x, normed, d_residual);
}

void HeadLayer::infer(const ResidualStream& stream, const Batch& batch,
                      const Totals* totals) const {
  if (stream.branch.size(0) == 0) {
    if (batch.logits) *batch.logits = allocate(batch.inputs, {0, vocabulary_}, at::kFloat);
    return;
  }
  const Tensor x = norm_.forward(stream, divisor(batch)).output;
  if (batch.logits) {
    const Tensor wanted =
        batch.continued.empty() ? x : kernels_.rows->gather_sum(x, batch.trained_tokens);
    *batch.logits = kernels_.logits->project(wanted, matrix_.weight(), cap(batch));
  }
  if (!batch.targets.defined() || batch.targets.numel() == 0) return;
  if (batch.head_inputs) {
    *batch.head_inputs = {with_targets(x, batch), matrix_.weight(), cap(batch)};
    return;
  }
  const Tensor losses = project({.x = with_targets(x, batch)}, batch).losses;
  totals->add_losses(losses);
  if (batch.losses.defined()) batch.losses.copy_(losses);
}

Tensor HeadLayer::with_targets(const Tensor& x, const Batch& batch) const {
  if (batch.targets.numel() == 0) return x.narrow(0, 0, 0);
  return batch.trained_tokens.defined() ? kernels_.rows->gather_sum(x, batch.trained_tokens) : x;
}

}  // namespace conclave
