#include "parallel/train/sharded_model.h"

#include <ATen/ops/empty.h>

#include "core/kernels/ops/experts_in_pieces.h"
#include "core/util/error.h"
#include "parallel/experts/all_to_all_dispatcher.h"

namespace conclave {
namespace {

int64_t micro_batch_tokens(const Config& config) {
  return std::min(config.train.micro_batch_size, config.train.batch_size) *
         config.model.context_length;
}

}  // namespace

ShardedModel::ShardedModel(const Config& config, const Mesh& mesh, const Device& device, Use use)
    : config_(config),
      mesh_(mesh),
      device_(device),
      kernels_(device.kernels(config.train.kernels)),
      placements_(config.model.num_layers,
                  Placement(config.moe.num_experts, mesh.expert_group->size())),
      parameters_(list_parameters(config.model, config.moe),
                  {.device = device.location(),
                   .compute_type = device.compute_type(config.train.precision),
                   .experts = std::vector(placements_.size(),
                                          placements_[0].experts_of(mesh.expert_group->rank())),
                   .trainable = use == Use::training,
                   .divisible_by = mesh.world->size(),
                   .has_exact_gradients = config.parallel.reproducible}) {
  if (mesh.expert_group->size() > 1) {
    kernels_.experts =
        experts_in_pieces(kernels_.experts, micro_batch_tokens(config) * config.moe.top_k);
  }
  assemble();
  kernels_description_ = concat(is_tuned() ? "tuned " : "", kernels_.name, " kernels");
  if (use != Use::training) return;
  if (!is_tuned() && config.parallel.reproducible) {
    reject("parallel.reproducible needs the tuned kernels, which do not start on this GPU");
  }
  if (is_tuned() && !device.location().is_cpu()) kernels_description_ += choose_gpu_paths();
}

HostWait ShardedModel::host_wait() const {
  return kernels_.experts->host_wait(expert_weights(config_.moe, parameters_, 0),
                                     micro_batch_tokens(config_) * config_.moe.top_k);
}

// A path that fails does so here, before the first step, so that every step takes the same one.
std::string ShardedModel::choose_gpu_paths() const {
  const ModelConfig& model = config_.model;
  const Tensor qkv = parameters_["token_embedding"].value.new_zeros(
      {micro_batch_tokens(config_), (model.num_heads + 2 * model.num_kv_heads) * model.head_dim});
  const std::string attention =
      kernels_.attention->choose_back_end(qkv, {.length = model.context_length,
                                                .heads = model.num_heads,
                                                .kv_heads = model.num_kv_heads,
                                                .head_dim = model.head_dim,
                                                .repeatable = config_.parallel.reproducible});
  return concat(", with ", attention, " attention and ",
                host_wait() == HostWait::none ? "grouped products" : "a product for each expert");
}

void ShardedModel::assemble() {
  std::vector<SharedDispatcher> dispatchers;
  dispatchers.reserve(placements_.size());
  for (const Placement& placement : placements_) {
    dispatchers.push_back(make_dispatcher(mesh_, placement, kernels_.rows, device_.location(),
                                          config_.parallel.reproducible));
  }
  transformer_.emplace(config_, parameters_, kernels_, dispatchers);
}

void ShardedModel::place_experts(const std::vector<Placement>& placements, const Fill& fill) {
  if (placements == placements_) return;
  transformer_.reset();  // or its views would keep every old bucket
  for (int64_t layer = 0; layer < std::ssize(placements); ++layer) {
    const Placement& after = placements[layer];
    if (after == placements_[layer]) continue;
    fill(parameters_.replace_experts(layer, after.experts_of(mesh_.expert_group->rank())),
         placements_[layer], after);
  }
  placements_ = placements;
  assemble();
}

Evaluation ShardedModel::evaluate(const Sequences& data) const {
  Communicator& world = *mesh_.world;
  const Totals totals(config_.model.num_layers, config_.moe.num_experts, device_.location());
  for (const MicroBatch& batch : share_of_batch(data.per_epoch(), config_.train.micro_batch_size,
                                                world.rank(), world.size())) {
    const Tensor tokens = at::empty({batch.size, data.length() + 1}, at::kInt);
    data.read(batch.first, batch.size, pointer<int32_t>(tokens));
    transformer_->evaluate(tokens.to(device_.location()), totals);
  }
  world.all_reduce(totals.all)->wait();
  const int64_t tokens = data.per_epoch() * data.length();
  return {totals.cross_entropy.item<double>() / static_cast<double>(tokens), tokens,
          read_expert_tokens(totals)};
}

std::vector<std::vector<int64_t>> read_expert_tokens(const Totals& totals) {
  std::vector<std::vector<int64_t>> layers;
  for (const Tensor& counts : totals.expert_tokens.to(at::kCPU, at::kLong).unbind()) {
    layers.emplace_back(pointer<int64_t>(counts), pointer<int64_t>(counts) + counts.numel());
  }
  return layers;
}

}  // namespace conclave
