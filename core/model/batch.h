#pragma once

#include "core/data/batch_source.h"
#include "core/kernels/ops/document_layout.h"
#include "core/model/sequence_state.h"
#include "core/util/random.h"

namespace conclave {

class Device;
struct RepeatedTokens;
struct TokenShare;

// All that decides a model's logits for some targets.
struct HeadInputs {
  Tensor x;  // [M, D]
  Weight matrix;
  float cap = 0;
};

// One micro-batch, on the device. Unless it is ragged, its tensors in training are views of buffers
// at fixed addresses, so that a CUDA graph can replay a step with new contents. It may have no
// sequences: the rank then only runs its experts on other ranks' tokens.
struct Batch {
  // A ragged batch is one row of N tokens, with no padding, and its M targets are one row too.
  static Batch of(const Documents& given, const Device& device);
  // One row with the runs' tokens. Those that start their sequence must come first, and are its
  // `documents`. The last token of each run stands in for a target.
  static Batch continuing(std::vector<SequenceRun> runs, const Device& device);

  Tensor inputs;   // [sequences, T] int32
  Tensor targets;  // [sequences, T] int32; undefined if no loss is wanted

  // These are for a ragged batch. The last two are undefined if every token has a target.
  std::shared_ptr<const DocumentLayout> documents;
  Tensor trained_tokens;  // [M, 1] int32: the token of each target
  Tensor target_slots;    // [N, 1] int32: each token's target, or -1
  std::shared_ptr<const std::vector<int32_t>> trained_on_host;  // `trained_tokens` again
  Tensor positions;  // [N] int32; undefined if each row of `inputs` counts from 0

  // If set, the routed experts compute the common starts of its documents once. The pass must not
  // be random.
  std::shared_ptr<const RepeatedTokens> repeats;

  // If set, the batch is one row with some of a micro-batch's tokens, and `documents` is of them
  // all.
  std::shared_ptr<const TokenShare> share;

  // If there are any, the mixers add `inputs` to these sequences.
  std::vector<SequenceRun> continued;
  const Device* device = nullptr;  // is then set too
  float temperature = 1;           // divides the logits

  // The stage that has the head fills in those of these that are given. The last two are only for
  // a pass with no gradient.
  Tensor losses;                      // [M] fp32: each target's
  Tensor* logits = nullptr;           // [N, V] fp32, or a row for each sequence that is continued
  HeadInputs* head_inputs = nullptr;  // of this rank's share

  // The rest is for training. Without a step key there is no dropout, router noise or capacity.
  Tensor loss_scale;  // fp32 scalar: 1 / the number of the step's targets on all ranks
  const int64_t* step_key = nullptr;  // seeds the step's random numbers; in device memory
  int64_t first_token = 0;            // the position of its first token in the whole step's batch
  float router_loss_scale = 0;        // 1 / (MoE layers × micro-batches in the step)
  TokenCounts step_tokens;            // on all ranks

  // These are for the objectives that need them.
  Tensor advantages;  // [M] fp32
  // [M] fp64 in multiples of loss_unit: the log-probabilities of the model that the run began as.
  // For DPO, any one target may stand for its whole document.
  Tensor reference;
  HeadInputs teacher;  // of this rank's share

  // Of the longest sequence or document.
  [[nodiscard]] int64_t length() const;
  // The number of targets that the tokens before this one have.
  [[nodiscard]] int64_t targets_before(int64_t token) const;
  // [M] int64: the document of each target of a ragged batch.
  [[nodiscard]] Tensor target_documents() const;

  // A site's number is 4·layer + use, and stored runs depend on that. A fifth use needs a range of
  // numbers of its own.
  enum class Use : std::uint8_t { embedding_dropout, attention_dropout, moe_dropout, router_noise };

  [[nodiscard]] RandomSite random(int64_t layer, Use use) const {
    return {step_key, static_cast<uint64_t>(layer) * 4 + static_cast<uint64_t>(use), first_token};
  }

  [[nodiscard]] Dropout dropout(double probability, float gain, int64_t layer, Use use) const {
    return {step_key ? static_cast<float>(probability) : 0.0F, random(layer, use), gain};
  }
};

}  // namespace conclave
