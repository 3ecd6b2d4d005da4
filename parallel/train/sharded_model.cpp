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

ShardedModel::ShardedModel(const Config& config, const Runtime& runtime, Use use)
    : config_(config),
      spec_(config),
      runtime_(runtime),
      placements_(spec_.blocks.size(),
                  Placement(config.moe.num_experts, runtime.mesh.expert_group->size())),
      parameters_(
          spec_.parameters,
          {.device = runtime.device.location(),
           .compute_type = runtime.compute_type,
           .experts = std::vector(placements_.size(),
                                  placements_[0].experts_of(runtime.mesh.expert_group->rank())),
           .trainable = use != Use::inference,
           .divisible_by = runtime.mesh.world->size(),
           .has_exact_gradients = runtime.reproducible}),
      dispatchers_(make_dispatchers()),
      transformer_(spec_, {.parameters = parameters_,
                           .kernels = runtime_.kernels,
                           .dispatchers = dispatchers_,
                           .repeatable = runtime.reproducible && use != Use::inference,
                           .lora = config.lora}) {
  Kernels& kernels = runtime_.kernels;
  if (runtime.mesh.expert_group->size() > 1) {
    kernels.experts =
        experts_in_pieces(kernels.experts, micro_batch_tokens(config) * config.moe.top_k);
  }
  kernels_description_ = concat(is_tuned() ? "tuned " : "", kernels.name, " kernels");
  if (use == Use::inference) return;
  if (!is_tuned() && runtime.reproducible) {
    reject("parallel.reproducible needs the tuned kernels, which do not start on this GPU");
  }
  if (is_tuned() && !runtime.device.location().is_cpu())
    kernels_description_ += choose_gpu_paths(use == Use::ragged_training);
}

SharedDispatcher ShardedModel::dispatcher_for(const Placement& placement) const {
  return make_dispatcher(runtime_.mesh, placement, runtime_.kernels.rows,
                         runtime_.device.location(), runtime_.reproducible);
}

std::vector<SharedDispatcher> ShardedModel::make_dispatchers() const {
  std::vector<SharedDispatcher> dispatchers(spec_.blocks.size());
  for (const int64_t layer : spec_.moe_layers)
    dispatchers[layer] = dispatcher_for(placements_[layer]);
  return dispatchers;
}

HostWait ShardedModel::host_wait() const {
  for (const Block& block : transformer_.blocks()) {
    const HostWait wait = block.feed_forward().host_wait(micro_batch_tokens(config_));
    if (wait != HostWait::none) return wait;
  }
  return HostWait::none;
}

// A code path that fails does so here, before the first step, so that every step takes the same
// one. Each distinct attention layer is tried once.
std::string ShardedModel::choose_gpu_paths(bool is_ragged) const {
  std::string back_ends;
  for (auto block = spec_.blocks.begin(); block != spec_.blocks.end(); ++block) {
    if (std::ranges::find(spec_.blocks, block->attention, &BlockSpec::attention) != block) continue;
    const AttentionLayer& layer = transformer_.blocks()[block - spec_.blocks.begin()].attention();
    const std::string name = layer.choose_back_end(micro_batch_tokens(config_), is_ragged);
    if (back_ends.find(name) == std::string::npos)
      back_ends += (back_ends.empty() ? "" : " and ") + name;
  }
  const char* library =
      host_wait() == HostWait::none ? "grouped products" : "a product for each expert";
  return concat(", with ", back_ends, " attention and ",
                runtime_.gpu.fuses(Fusable::experts) ? "CUTLASS experts" : library,
                runtime_.gpu.fuses(Fusable::head) ? ", and a CUTLASS head" : "");
}

void ShardedModel::place_experts(const std::vector<Placement>& placements, const Fill& fill) {
  for (const int64_t layer : spec_.moe_layers) {
    const Placement& after = placements[layer];
    if (after == placements_[layer]) continue;
    parameters_.replace_experts(layer, after.experts_of(runtime_.mesh.expert_group->rank()),
                                [&](const Bucket& old, const Bucket& fresh) {
                                  fill(old, fresh, placements_[layer], after);
                                });
    placements_[layer] = after;
    dispatchers_[layer] = dispatcher_for(after);
  }
}

Totals ShardedModel::make_totals() const {
  return {std::ssize(spec_.blocks), config_.moe.num_experts, runtime_.device.location()};
}

Evaluation ShardedModel::evaluate(const Sequences& data) const {
  Communicator& world = *runtime_.mesh.world;
  const Totals totals = make_totals();
  for (const MicroBatch& range : share_of_batch(data.per_epoch(), config_.train.micro_batch_size,
                                                world.rank(), world.size())) {
    if (data.is_ragged()) {
      transformer_.evaluate(
          Batch::of(data.read_documents(range.first, range.size), runtime_.device), totals);
      continue;
    }
    Tensor tokens = at::empty({2, range.size, data.length()}, at::kInt);
    data.read(range.first, range.size, pointer<int32_t>(tokens[0]), pointer<int32_t>(tokens[1]));
    tokens = tokens.to(runtime_.device.location());
    transformer_.evaluate({.inputs = tokens[0], .targets = tokens[1]}, totals);
  }
  world.all_reduce(totals.all)->wait();
  const int64_t tokens = data.epoch_tokens().trained;
  return {totals.cross_entropy.item<double>() / static_cast<double>(tokens), tokens,
          spec_.of_moe_layers(totals.read_expert_tokens())};
}

}  // namespace conclave
