#include "parallel/trainer.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include "core/kernels/trace.h"
#include "core/optim/schedule.h"

namespace conclave {
namespace {

// Router losses are averaged over this many layers and micro-batches.
int64_t router_passes(const Config& config) {
  return config.model.num_layers * ceil_div(config.train.batch_size, config.train.micro_batch_size);
}

void check_recordable(const ShardedModel& model, const MoeConfig& moe) {
  if (!model.kernels().experts->waits_for_device(expert_weights(moe, model.parameters(), 0)))
    return;
  reject(
      "train.cuda_graph needs a step that never waits for the GPU: tuned kernels, bf16, an SM90 ",
      "or SM100 GPU, under 1,024 experts, and model.emb_dim and moe.expert_dim that are ",
      "multiples of 8. Set it to false");
}

}  // namespace

Trainer::Trainer(const Config& config, const Mesh& mesh, const Device& device, Sequences data)
    : config_(config),
      mesh_(mesh),
      device_(device),
      data_(std::move(data)),
      model_(config, mesh, device, ShardedModel::Use::training),
      optimizer_(config.optimizer, model_.parameters(), mesh, *model_.kernels().adamw),
      share_(share_of_batch(config.train.batch_size, config.train.micro_batch_size,
                            mesh.world->rank(), mesh.world->size())),
      totals_(config.model.num_layers, config.moe.num_experts, device.location()) {
  int64_t sequences = 0;
  for (const MicroBatch& batch : share_) sequences += batch.size;
  tokens_ = allocate(totals_.all, {sequences, data_.length() + 1}, at::kInt);
  step_key_ = allocate(totals_.all, {1}, at::kLong);
  adamw_step_ = allocate(totals_.all, {sizeof(AdamWStep) / sizeof(float)}, at::kFloat);
  grad_norm_ = allocate(totals_.all, {}, at::kFloat);
  skipped_updates_ = allocate(totals_.all, {}, at::kLong).zero_();
  if (config.train.cuda_graph) check_recordable(model_, config.moe);
}

void Trainer::start_from(const TensorSource& weights) { optimizer_.load_weights(weights); }

void Trainer::resume_from(const Checkpoint& checkpoint) {
  optimizer_.load_weights(checkpoint);
  optimizer_.load_moments(checkpoint);
  next_tokens_ = {};
  progress_ = checkpoint.manifest().progress;
}

void Trainer::step() {
  const TraceRange range("step");
  upload_inputs();
  const auto work = [this] {
    run_micro_batches();
    apply_gradients();
  };
  if (recorded_step_) {
    recorded_step_();
    return;
  }
  work();
  if (config_.train.cuda_graph) recorded_step_ = device_.record(work);
}

void Trainer::compute_gradients() {
  upload_inputs();
  run_micro_batches();
}

Tensor Trainer::read_tokens(int64_t first_sequence) const {
  Tensor tokens = at::empty(tokens_.sizes(), at::kInt);
  int32_t* next = pointer<int32_t>(tokens);
  for (const MicroBatch& batch : share_) {
    data_.read(first_sequence + batch.first, batch.size, next);
    next += batch.size * tokens.size(1);
  }
  return tokens;
}

void Trainer::upload_inputs() {
  device_.upload(next_tokens_.valid() ? next_tokens_.get() : read_tokens(progress_.sequences),
                 tokens_);
  progress_ = {progress_.step + 1, progress_.sequences + config_.train.batch_size};
  next_tokens_ = std::async(std::launch::async, &Trainer::read_tokens, this, progress_.sequences);

  const uint64_t key = random_bits(random_key(config_.seed, RandomUse::step), progress_.step);
  device_.upload(at::tensor({static_cast<int64_t>(key)}, at::kLong), step_key_);
  const auto [lr, first, second] =
      adamw_step(config_.optimizer, progress_.step, config_.train.steps);
  device_.upload(at::tensor({lr, first, second}, at::kFloat), adamw_step_);
}

// Losses are scaled by global counts, so the gradients of all ranks and rounds are a plain sum.
void Trainer::run_micro_batches() const {
  const int64_t length = data_.length();
  const float per_token = 1.0F / static_cast<float>(config_.train.batch_size * length);
  totals_.all.zero_();
  int64_t done = 0;
  for (const MicroBatch& batch : share_) {
    const Pass pass{.length = length,
                    .step_key = pointer<int64_t>(step_key_),
                    .first_token = batch.first * length,
                    .layer_loss_share = 1.0F / static_cast<float>(router_passes(config_))};
    model_.transformer().train(tokens_.narrow(0, done, batch.size), pass, per_token, totals_);
    done += batch.size;
  }
  grad_norm_.copy_(optimizer_.reduce_gradients());
}

void Trainer::apply_gradients() const {
  optimizer_.update(adamw_step_, grad_norm_);
  skipped_updates_.add_(grad_norm_.isfinite().logical_not());
}

StepMetrics Trainer::metrics() const {
  const Totals sums(config_.model.num_layers, config_.moe.num_experts, device_.location());
  sums.all.copy_(totals_.all);
  mesh_.world->all_reduce(sums.all)->wait();
  const auto tokens = static_cast<double>(config_.train.batch_size * data_.length());
  const auto passes = static_cast<double>(router_passes(config_));
  return {.loss = sums.cross_entropy.item<double>() / tokens,
          .balance_loss = sums.router_losses[0].item<double>() / passes,
          .z_loss = sums.router_losses[1].item<double>() / passes,
          .grad_norm = grad_norm_.item<double>(),
          .lr = learning_rate(config_.optimizer, progress_.step, config_.train.steps),
          .skipped_updates = skipped_updates_.item<int64_t>(),
          .expert_tokens = read_expert_tokens(sums)};
}

}  // namespace conclave
