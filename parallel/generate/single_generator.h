#pragma once

#include "parallel/generate/decoding_pass.h"

namespace conclave {

// Continues one sequence at a time, of any length, and reuses what a prompt shares with the last.
// All ranks work on the same sequence, so both methods are collective.
class SingleGenerator {
 public:
  // `ranks` is all of the model's ranks, and accepts host tensors. It and `model` must outlive the
  // generator, and the weights must not change meanwhile. Only tokens below `choices` are drawn.
  SingleGenerator(const ShardedModel& model, Communicator& ranks, int64_t choices);

  // The tokens of a prompt that begin the last sequence too, and those that must be computed.
  struct PromptCounts {
    int64_t reused;
    int64_t computed;
  };

  // Starts a sequence with as much of the end of `prompt` as the context holds. It must not be
  // empty. The prompts are numbered like the rows of a Generator.
  PromptCounts submit(std::span<const int32_t> prompt);

  struct Draw {
    int32_t token;
    Tensor logits;  // [V] fp32 on the device; undefined on a stage that does not have the head
  };

  // Draws the next token, and appends it to the sequence.
  Draw step(const SamplingOptions& sampling);

 private:
  // Keeps the state of the first `length` tokens, or of none if a mixer cannot go back.
  void rewind(int64_t length);

  const ShardedModel& model_;
  Communicator& ranks_;
  int64_t choices_;
  int64_t context_;
  SequenceState blank_;
  std::vector<int32_t> tokens_;  // the first `state_.length` have been computed
  SequenceState state_;
  int64_t draws_ = 0;  // counted over all prompts, so that each has its own random numbers
};

}  // namespace conclave
