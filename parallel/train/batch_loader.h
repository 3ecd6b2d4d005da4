#pragma once

#include <future>

#include "core/data/batch_source.h"
#include "core/model/batch.h"
#include "parallel/topology/runtime.h"

namespace conclave {

// A step's completions, as the micro-batches of all ranks.
struct Rollouts {
  struct MicroBatch {
    Documents documents;
    std::vector<float> advantages;  // by target, as is the next
    std::vector<float> log_probs;   // in the generator
  };

  std::vector<MicroBatch> micro_batches;
  TokenCounts
      tokens;  // with those of the completions that were left out, as having nothing to teach
};

// Brings this rank's share of each step's batch to the device. Unless the source is ragged, it goes
// into buffers at fixed addresses.
class BatchLoader {
 public:
  // `source` and the runtime's device must outlive it.
  BatchLoader(const Config& config, const Runtime& runtime, const BatchSource& source,
              int64_t moe_layers, bool has_noise);
  BatchLoader(const BatchLoader&) = delete;
  BatchLoader& operator=(const BatchLoader&) = delete;

  // Uploads the batch that starts at this sequence of the source, and the step's random key.
  // A thread then reads the batch that follows it.
  void load(int64_t step, int64_t first_sequence);

  // Uploads these in its place. Each batch's `losses` start as the generator's.
  void load(int64_t step, const Rollouts& rollouts);

  // All ranks have equally many, but some may have no sequences.
  [[nodiscard]] const std::vector<Batch>& micro_batches() const { return micro_batches_; }
  [[nodiscard]] std::span<Batch> micro_batches() { return micro_batches_; }
  // The same on the host, if they are ragged.
  [[nodiscard]] std::span<const Documents> documents() const { return documents_; }
  // Router losses are averaged over this many pairs of an MoE layer and a micro-batch.
  [[nodiscard]] int64_t router_calls() const { return moe_layers_ * step_micro_batches_; }
  // After a step on rollouts: how far a log-probability of this rank's is from the generator's at
  // most.
  [[nodiscard]] Tensor log_prob_gap() const;
  // Of the last batch that was loaded, on all ranks.
  [[nodiscard]] TokenCounts step_tokens() const { return step_tokens_; }

 private:
  // This rank's share of a batch, on the host: one of the first two.
  struct Share {
    Tensor tokens;
    std::vector<Documents> documents;  // by micro-batch
    TokenCounts step_tokens;
  };

  [[nodiscard]] Share read(int64_t first_sequence) const;
  void upload_ragged();
  void upload_key(int64_t step) const;
  // `round` is its place among this rank's micro-batches.
  [[nodiscard]] Batch for_training(Batch batch, int64_t round) const;

  const Device& device_;
  const BatchSource& source_;
  const Communicator& peers_;  // the ranks that have the other micro-batches
  int64_t seed_;
  int64_t moe_layers_;
  bool has_noise_;
  bool finds_repeats_;  // a context group cannot, so reproducible mode does not either
  float temperature_;
  int64_t micro_batch_tokens_;
  int64_t step_micro_batches_;
  int64_t batch_size_;
  std::vector<MicroBatch> share_;
  Tensor tokens_;    // [2, this rank's sequences, T] int32: inputs, then targets
  Tensor step_key_;  // [1] int64
  Tensor loss_scale_;
  TokenCounts step_tokens_;
  std::vector<Documents> documents_;
  std::vector<Batch> micro_batches_;
  std::vector<Tensor> sampled_losses_;  // by micro-batch
  int64_t prefetched_from_ = -1;        // the first sequence of `prefetched_`
  std::future<Share> prefetched_;       // the last member, since its thread uses the others
};

}  // namespace conclave
