#include "parallel/generate/single_generator.h"

namespace conclave {

SingleGenerator::SingleGenerator(const ShardedModel& model, Communicator& ranks, int64_t choices)
    : model_(model),
      ranks_(ranks),
      choices_(choices),
      context_(model.spec().model.context_length),
      blank_(model.transformer().new_sequence()),
      state_(blank_.fork()) {}

SingleGenerator::PromptCounts SingleGenerator::submit(std::span<const int32_t> prompt) {
  prompt = prompt.last(std::min(std::ssize(prompt), context_));
  const int64_t shared = std::ranges::mismatch(prompt, tokens_).in1 - prompt.begin();
  // The last token is always computed, because its logits are not kept.
  rewind(std::min({state_.length, shared, std::ssize(prompt) - 1}));
  tokens_.assign(prompt.begin(), prompt.end());
  return {.reused = state_.length, .computed = std::ssize(prompt) - state_.length};
}

SingleGenerator::Draw SingleGenerator::step(const SamplingOptions& sampling) {
  // When the context is full, the sequence starts again from its newer half.
  if (std::ssize(tokens_) > context_) {
    tokens_.erase(tokens_.begin(), tokens_.end() - ceil_div(context_, 2));
    rewind(0);
  }
  // Attention that extends a cache has working memory for each token, so it takes them in pieces.
  constexpr int64_t piece = 128;
  std::array<DecodingBatch, 1> batch;
  while (state_.length < std::ssize(tokens_)) {
    const std::span left = std::span(tokens_).subspan(state_.length);
    const int64_t count = state_.length == 0 ? std::ssize(left) : std::min(std::ssize(left), piece);
    batch[0] = {{{&state_, left.first(count)}}};
    // Every rank must go on with the same token, whatever its own rounding.
    if (count == std::ssize(left) && model_.runtime().mesh.dense_replicas->rank() == 0)
      batch[0].add_draw(sample_key(sampling.seed, 0, 0), draws_++);
    run_decoding_pass(model_, batch, {sampling, choices_});
  }
  const auto token = gather_draws(model_, batch, 0, 1)[0][0].item<int32_t>();
  return {tokens_.emplace_back(token), batch[0].logits.defined() ? batch[0].logits[0] : Tensor()};
}

// Stages may have different kinds of mixer, and must all keep the same tokens.
void SingleGenerator::rewind(int64_t length) {
  if (length == state_.length) return;
  if (on_any_rank(ranks_, !state_.rewind(length))) state_ = blank_.fork();
}

}  // namespace conclave
