#include "parallel/train/batch_loader.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include "core/model/layers/repeated_tokens.h"

namespace conclave {

BatchLoader::BatchLoader(const Config& config, const Runtime& runtime, const BatchSource& source,
                         int64_t moe_layers, bool has_noise)
    : device_(runtime.device),
      source_(source),
      peers_(*runtime.mesh.data_parallel),
      seed_(config.seed),
      moe_layers_(moe_layers),
      has_noise_(has_noise),
      finds_repeats_(!has_noise && !config.parallel.reproducible),
      temperature_(config.model_temperature()),
      micro_batch_tokens_(config.micro_batch_tokens()),
      step_micro_batches_(ceil_div(config.train.batch_size, config.train.micro_batch_size)),
      batch_size_(config.train.batch_size),
      share_(
          share_of_batch(batch_size_, config.train.micro_batch_size, peers_.rank(), peers_.size())),
      step_key_(at::empty({1}, at::device(device_.location()).dtype(at::kLong))) {
  const int64_t length = config.model.context_length;
  int64_t sequences = 0;
  for (const MicroBatch& range : share_) sequences += range.size;
  tokens_ = allocate(step_key_, {2, sequences, length}, at::kInt);
  // Losses are scaled by global counts, so the step's gradient is a plain sum over all ranks.
  loss_scale_ =
      allocate(step_key_, {}, at::kFloat).fill_(1.0F / static_cast<float>(batch_size_ * length));

  int64_t done = 0;
  for (const MicroBatch& range : share_) {
    const Tensor tokens = tokens_.narrow(1, done, range.size);
    micro_batches_.push_back(for_training({tokens[0], tokens[1]}, std::ssize(micro_batches_)));
    done += range.size;
  }
}

Batch BatchLoader::for_training(Batch batch, int64_t round) const {
  batch.temperature = temperature_;
  batch.loss_scale = loss_scale_;
  batch.step_key = has_noise_ ? pointer<int64_t>(step_key_) : nullptr;
  batch.first_token = (round * peers_.size() + peers_.rank()) * micro_batch_tokens_;
  batch.router_loss_scale = 1.0F / static_cast<float>(router_calls());
  batch.step_tokens = step_tokens_;
  return batch;
}

void BatchLoader::load(int64_t step, int64_t first_sequence) {
  const bool is_prefetched = prefetched_from_ == first_sequence;
  Share share = is_prefetched ? prefetched_.get() : read(first_sequence);
  step_tokens_ = share.step_tokens;
  if (source_.is_ragged()) {
    documents_ = std::move(share.documents);
    upload_ragged();
  } else {
    device_.upload(share.tokens, tokens_);
  }
  prefetched_from_ = first_sequence + batch_size_;
  prefetched_ = std::async(std::launch::async, &BatchLoader::read, this, prefetched_from_);
  upload_key(step);
}

void BatchLoader::load(int64_t step, const Rollouts& rollouts) {
  step_tokens_ = rollouts.tokens;
  step_micro_batches_ = std::ssize(rollouts.micro_batches);
  std::vector<const Rollouts::MicroBatch*> own;
  for (int64_t i = peers_.rank(); i < step_micro_batches_; i += peers_.size())
    own.push_back(&rollouts.micro_batches[i]);
  documents_.assign(ceil_div(step_micro_batches_, peers_.size()), {});
  for (size_t i = 0; i < own.size(); ++i) documents_[i] = own[i]->documents;
  upload_ragged();
  sampled_losses_.clear();
  for (size_t i = 0; i < own.size(); ++i) {
    micro_batches_[i].advantages = device_.copy_of(own[i]->advantages);
    sampled_losses_.push_back(device_.copy_of(own[i]->log_probs).neg_());
    micro_batches_[i].losses = sampled_losses_.back().clone();
  }
  upload_key(step);
}

// The losses that other ranks have computed are still the generator's here.
Tensor BatchLoader::log_prob_gap() const {
  Tensor gap = loss_scale_.new_zeros({});
  for (size_t i = 0; i < sampled_losses_.size(); ++i)
    gap = gap.maximum(sampled_losses_[i].sub(micro_batches_[i].losses).abs_().max());
  return gap;
}

void BatchLoader::upload_key(int64_t step) const {
  const uint64_t key = random_bits(random_key(seed_, RandomUse::step), step);
  device_.upload(at::tensor({static_cast<int64_t>(key)}, at::kLong), step_key_);
}

void BatchLoader::upload_ragged() {
  device_.upload(
      at::tensor({1.0F / static_cast<float>(step_tokens_.trained)}, at::kFloat).squeeze(),
      loss_scale_);
  micro_batches_.clear();
  for (const Documents& own : documents_) {
    micro_batches_.push_back(for_training(Batch::of(own, device_), std::ssize(micro_batches_)));
    if (finds_repeats_) micro_batches_.back().repeats = RepeatedTokens::find(own, device_);
  }
}

BatchLoader::Share BatchLoader::read(int64_t first_sequence) const {
  Share share{.step_tokens = source_.count_tokens(first_sequence, batch_size_)};
  if (source_.is_ragged()) {
    for (const MicroBatch& range : share_) {
      share.documents.push_back(source_.read_documents(first_sequence + range.first, range.size));
    }
    return share;
  }
  share.tokens = at::empty(tokens_.sizes(), at::kInt);
  auto* inputs = pointer<int32_t>(share.tokens);
  for (const MicroBatch& range : share_) {
    source_.read(first_sequence + range.first, range.size, inputs, inputs + tokens_.numel() / 2);
    inputs += range.size * tokens_.size(2);
  }
  return share;
}

}  // namespace conclave
