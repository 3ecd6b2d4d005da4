#include "parallel/generate/generator.h"

#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/tensor.h>

#include "core/kernels/support/trace.h"
#include "parallel/train/run_schedule.h"

namespace conclave {

Generator::Generator(const ShardedModel& model, Communicator& ranks, int64_t choices)
    : model_(model),
      ranks_(ranks),
      choices_(choices),
      context_(model.spec().model.context_length),
      schedule_(model.schedule(1, /*is_training=*/false)),
      state_(model.transformer().new_sequence()) {}

Generator::PromptCounts Generator::submit(std::span<const int32_t> prompt) {
  prompt = prompt.last(std::min(std::ssize(prompt), context_));
  const int64_t shared = std::ranges::mismatch(prompt, tokens_).in1 - prompt.begin();
  // The last token is always computed, because its logits are not kept.
  rewind(std::min({state_.length, shared, std::ssize(prompt) - 1}));
  tokens_.assign(prompt.begin(), prompt.end());
  return {.reused = state_.length, .computed = std::ssize(prompt) - state_.length};
}

Generator::Draw Generator::step(const SamplingOptions& sampling) {
  // When the context is full, the sequence starts again from its newer half.
  if (std::ssize(tokens_) > context_) {
    tokens_.erase(tokens_.begin(), tokens_.end() - ceil_div(context_, 2));
    rewind(0);
  }
  // Attention that extends a cache holds all its scores at once, so it takes the tokens in pieces.
  constexpr int64_t piece = 128;
  Tensor logits;
  while (state_.length < std::ssize(tokens_)) {
    const int64_t left = std::ssize(tokens_) - state_.length;
    logits = extend(state_.length == 0 ? left : std::min(left, piece));
  }

  int32_t own = 0;
  if (logits.defined()) {
    logits = logits[0].cpu();
    own = sample_token(std::span(pointer<float>(logits), choices_), sampling, draws_++);
  }
  // Every rank must go on with the same token, whatever its own rounding.
  const bool decides = logits.defined() && model_.runtime().mesh.dense_replicas->rank() == 0;
  const Tensor agreed = at::scalar_tensor(decides ? own : 0, at::kInt);
  ranks_.all_reduce(agreed)->wait();
  return {tokens_.emplace_back(agreed.item<int32_t>()), logits};
}

// Stages may have different kinds of mixer, and must all keep the same tokens.
void Generator::rewind(int64_t length) {
  if (length == state_.length) return;
  if (on_any_rank(ranks_, !state_.rewind(length))) state_ = model_.transformer().new_sequence();
}

Tensor Generator::extend(int64_t count) {
  const at::ArrayRef<int32_t> fresh(&tokens_[state_.length], count);
  const Tensor inputs = at::tensor(fresh, at::kInt).to(model_.runtime().device.location());
  const TraceRange range(Phase::step);
  Tensor logits;
  const std::array batches{
      Batch{.inputs = inputs.view({1, -1}), .continued = &state_, .logits = &logits}};
  run_schedule(schedule_, model_, batches, {});
  state_.length += count;
  return logits;
}

}  // namespace conclave
