#pragma once

#include <future>

#include "core/data/batch_source.h"
#include "core/model/batch.h"
#include "parallel/topology/runtime.h"

namespace conclave {

// Brings this rank's share of each step's batch to the device. Unless the source is ragged, it goes
// into buffers at fixed addresses.
class BatchLoader {
 public:
  // `source` and the runtime's device must outlive it.
  BatchLoader(const Config& config, const Runtime& runtime, const BatchSource& source,
              float router_loss_scale);
  BatchLoader(const BatchLoader&) = delete;
  BatchLoader& operator=(const BatchLoader&) = delete;

  // Uploads the batch that starts at this sequence of the source, and the step's random key.
  // A thread then reads the batch that follows it.
  void load(int64_t step, int64_t first_sequence);

  // All ranks have equally many, but some may have no sequences.
  [[nodiscard]] const std::vector<Batch>& micro_batches() const { return micro_batches_; }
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
  void upload_ragged(const Share& share);

  const Device& device_;
  const BatchSource& source_;
  int64_t seed_;
  int64_t batch_size_;
  std::vector<MicroBatch> share_;
  Tensor tokens_;    // [2, this rank's sequences, T] int32: inputs, then targets
  Tensor step_key_;  // [1] int64
  Tensor loss_scale_;
  TokenCounts step_tokens_;
  std::vector<Batch> micro_batches_;
  int64_t prefetched_from_ = -1;   // the first sequence of `prefetched_`
  std::future<Share> prefetched_;  // the last member, since its thread uses the others
};

}  // namespace conclave
