#include "parallel/train/batch_loader.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

namespace conclave {

BatchLoader::BatchLoader(const Config& config, const Runtime& runtime, const BatchSource& source,
                         float router_loss_scale)
    : device_(runtime.device),
      source_(source),
      seed_(config.seed),
      batch_size_(config.train.batch_size),
      share_(share_of_batch(batch_size_, config.train.micro_batch_size, runtime.mesh.world->rank(),
                            runtime.mesh.world->size())),
      step_key_(at::empty({1}, at::device(device_.location()).dtype(at::kLong))) {
  const int64_t length = config.model.context_length;
  int64_t sequences = 0;
  for (const MicroBatch& range : share_) sequences += range.size;
  tokens_ = allocate(step_key_, {2, sequences, length}, at::kInt);
  // Losses are scaled by global counts, so the step's gradient is a plain sum over all ranks.
  const Tensor loss_scale =
      allocate(step_key_, {}, at::kFloat).fill_(1.0F / static_cast<float>(batch_size_ * length));
  int64_t done = 0;
  for (const MicroBatch& range : share_) {
    const Tensor tokens = tokens_.narrow(1, done, range.size);
    micro_batches_.push_back({.inputs = tokens[0],
                              .targets = tokens[1],
                              .loss_scale = loss_scale,
                              .step_key = pointer<int64_t>(step_key_),
                              .first_token = range.first * length,
                              .router_loss_scale = router_loss_scale});
    done += range.size;
  }
}

void BatchLoader::load(int64_t step, int64_t first_sequence) {
  const bool is_prefetched = prefetched_from_ == first_sequence;
  device_.upload(is_prefetched ? prefetched_.get() : read(first_sequence), tokens_);
  prefetched_from_ = first_sequence + batch_size_;
  prefetched_ = std::async(std::launch::async, &BatchLoader::read, this, prefetched_from_);

  const uint64_t key = random_bits(random_key(seed_, RandomUse::step), step);
  device_.upload(at::tensor({static_cast<int64_t>(key)}, at::kLong), step_key_);
}

Tensor BatchLoader::read(int64_t first_sequence) const {
  Tensor tokens = at::empty(tokens_.sizes(), at::kInt);
  int32_t* inputs = pointer<int32_t>(tokens);
  for (const MicroBatch& range : share_) {
    source_.read(first_sequence + range.first, range.size, inputs, inputs + tokens.numel() / 2);
    inputs += range.size * tokens.size(2);
  }
  return tokens;
}

}  // namespace conclave
