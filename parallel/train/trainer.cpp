#include "parallel/train/trainer.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include <set>

#include "core/kernels/support/fallback.h"
#include "core/kernels/support/trace.h"
#include "core/optim/lr_schedule.h"

namespace conclave {
namespace {

// Router losses are averaged over this many layers and micro-batches.
int64_t router_passes(const Config& config) {
  return config.model.num_layers * ceil_div(config.train.batch_size, config.train.micro_batch_size);
}

// The checkpoint's placements, if they give every rank of a group of this size an expert.
std::optional<std::vector<Placement>> stored_placements(const Manifest& manifest, int ep_size) {
  std::vector<Placement> placements;
  for (const std::vector<int64_t>& owners : manifest.placement) {
    const std::set used(owners.begin(), owners.end());
    if (std::ssize(used) != ep_size || *used.rbegin() != ep_size - 1) return {};
    placements.emplace_back(owners, ep_size);
  }
  return placements;
}

}  // namespace

Trainer::Trainer(const Config& config, const Mesh& mesh, const Device& device, TokenReader data)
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
  tokens_ = allocate(totals_.all, {sequences, config_.model.context_length + 1}, at::kInt);
  step_key_ = allocate(totals_.all, {1}, at::kLong);
  adamw_step_ = allocate(totals_.all, {sizeof(AdamWStep) / sizeof(float)}, at::kFloat);
  grad_norm_ = allocate(totals_.all, {}, at::kFloat);
  skips_ = allocate(totals_.all, {2}, at::kLong).zero_();
  // Where the reference kernels only stand in for others, the settings are not at fault.
  const bool has_chosen_kernels =
      config.train.kernels == KernelChoice::reference || model_.is_tuned();
  if (config.train.cuda_graph && has_chosen_kernels &&
      model_.host_wait() == HostWait::for_the_model) {
    reject(
        "train.cuda_graph needs a step that never waits for the GPU: tuned kernels, bf16, under ",
        "1,024 experts, model.emb_dim and moe.expert_dim that are multiples of 8, and no tensor ",
        "of 2^31 elements in the experts. Set it to false");
  }
}

void Trainer::start_from(const TensorSource& weights) { optimizer_.load_weights(weights); }

void Trainer::resume_from(const Checkpoint& checkpoint) {
  if (const auto stored = stored_placements(checkpoint.manifest(), mesh_.expert_group->size())) {
    place_experts(*stored);
  }
  optimizer_.load_weights(checkpoint);
  optimizer_.load_moments(checkpoint);
  next_tokens_ = {};
  progress_ = checkpoint.manifest().progress;
}

void Trainer::step() {
  const TraceRange range(Phase::step);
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
  if (!config_.train.cuda_graph) return;
  const bool waits = model_.host_wait() != HostWait::none;
  if (waits) {
    warn_of_fallback(
        FallbackCause::lacking,
        "train.cuda_graph needs the grouped product, so the step runs without a graph");
  }
  recorded_step_ = waits ? work : device_.record(work);
}

void Trainer::compute_gradients() {
  upload_inputs();
  run_micro_batches();
}

Tensor Trainer::read_tokens(int64_t first_sequence) const {
  Tensor tokens = at::empty(tokens_.sizes(), at::kInt);
  int32_t* next = pointer<int32_t>(tokens);
  for (const MicroBatch& batch : share_) {
    data_(first_sequence + batch.first, batch.size, next);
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
void Trainer::run_micro_batches() {
  const int64_t length = config_.model.context_length;
  std::vector<TrainingBatch> batches;
  int64_t done = 0;
  for (const MicroBatch& batch : share_) {
    batches.push_back({tokens_.narrow(0, done, batch.size),
                       {.length = length,
                        .step_key = pointer<int64_t>(step_key_),
                        .first_token = batch.first * length,
                        .layer_loss_share = 1.0F / static_cast<float>(router_passes(config_))}});
    done += batch.size;
  }

  const bool overlaps = config_.parallel.overlap;
  const size_t at_once = overlaps && mesh_.expert_group->size() > 1 ? batches.size() : 1;
  const float per_token = 1.0F / static_cast<float>(config_.train.batch_size * length);
  totals_.all.zero_();
  UnitHooks hooks{.needs_weights = [this](int64_t unit) { optimizer_.gather_weights(unit); }};
  for (std::span left(batches); !left.empty();) {
    const size_t count = std::min(at_once, left.size());
    if (overlaps && count == left.size()) {
      hooks.has_gradients = [this](int64_t unit) { optimizer_.start_reduction(unit); };
    }
    model_.transformer().train(left.first(count), per_token, totals_, hooks);
    left = left.subspan(count);
  }
  grad_norm_.copy_(optimizer_.reduce_gradients(totals_.all.sum()));
}

void Trainer::apply_gradients() {
  optimizer_.update(adamw_step_, grad_norm_);
  if (!config_.parallel.overlap) gather_weights();
  const Tensor skipped = grad_norm_.isfinite().logical_not();
  skips_.add_(skipped)[1].mul_(skipped);
  if (RouterState(model_.parameters(), 0).exists()) update_router_state(skipped.logical_not());
}

// Every rank makes the same change to its own copy. Unit 0 has been gathered, so none undoes it.
void Trainer::update_router_state(const Tensor& applies) const {
  const Tensor counts = totals_.expert_tokens.clone();
  mesh_.world->all_reduce(counts)->wait();
  for (int64_t layer = 0; layer < counts.size(0); ++layer) {
    RouterState(model_.parameters(), layer).update(counts[layer], config_.moe.bias_rate, applies);
  }
}

Evaluation Trainer::evaluate(const Sequences& data) {
  gather_weights();
  return model_.evaluate(data);
}

// One step's load is used, not an average, so that a resumed run makes the same moves.
bool Trainer::rebalance() {
  const int ep_size = mesh_.expert_group->size();
  if (ep_size == 1 || config_.moe.num_experts <= ep_size) return false;
  const std::vector<Placement> wanted =
      rebalance_experts(model_.placements(), metrics().expert_tokens);
  if (wanted == model_.placements()) return false;
  place_experts(wanted);
  return true;
}

void Trainer::place_experts(const std::vector<Placement>& placements) {
  model_.place_experts(placements, std::bind_front(&ShardedOptimizer::move_experts, &optimizer_));
}

int64_t Trainer::state_bytes() const {
  size_t bytes = 0;
  for (const auto& [bucket, group, spec, state, segments] : optimizer_.shards()) {
    bytes += bucket.value.nbytes() + bucket.grad.nbytes() + state.first_moment.nbytes() +
             state.second_moment.nbytes();
    if (!state.master.is_same(state.value)) bytes += state.master.nbytes();
  }
  return static_cast<int64_t>(bytes);
}

Skips Trainer::skips() const {
  const Tensor counts = skips_.cpu();
  return {pointer<int64_t>(counts)[0], pointer<int64_t>(counts)[1]};
}

StepMetrics Trainer::metrics() const {
  const Totals sums(config_.model.num_layers, config_.moe.num_experts, device_.location());
  sums.all.copy_(totals_.all);
  mesh_.world->all_reduce(sums.all)->wait();
  const auto tokens = static_cast<double>(config_.train.batch_size * config_.model.context_length);
  const auto passes = static_cast<double>(router_passes(config_));
  const int64_t layers = config_.model.num_layers;
  const Tensor losses = sums.router_losses.cpu();
  const Tensor entropies = losses.select(1, 2).mul(layers).div(passes).contiguous();
  return {.loss = sums.cross_entropy.item<double>() / tokens,
          .balance_loss = losses.sum(0)[0].item<double>() / passes,
          .z_loss = losses.sum(0)[1].item<double>() / passes,
          .grad_norm = grad_norm_.item<double>(),
          .lr = learning_rate(config_.optimizer, progress_.step, config_.train.steps),
          .expert_tokens = read_expert_tokens(sums),
          .router_entropy = {pointer<double>(entropies), pointer<double>(entropies) + layers},
          .dropped_share = sums.dropped.item<double>() / tokens /
                           static_cast<double>(layers * config_.moe.top_k)};
}

}  // namespace conclave
