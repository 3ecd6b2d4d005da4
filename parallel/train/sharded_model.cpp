#include "parallel/train/sharded_model.h"

#include "core/kernels/ops/experts_in_pieces.h"
#include "core/util/error.h"
#include "parallel/estimate/workload.h"
#include "parallel/experts/all_to_all_dispatcher.h"

namespace conclave {
namespace {

int64_t tokens_per_micro_batch(const Config& config) {
  return std::min(config.train.micro_batch_size, config.train.batch_size) *
         config.model.context_length;
}

// A rank whose experts serve other ranks may be sent far more than its share of the tokens.
Runtime with_bounded_experts(Runtime runtime, const Config& config) {
  if (runtime.mesh.expert_group->size() > 1) {
    const int64_t share = tokens_per_micro_batch(config) * config.moe.top_k;
    runtime.kernels.experts = experts_in_pieces(runtime.kernels.experts, share);
  }
  return runtime;
}

}  // namespace

ShardedModel::ShardedModel(const Config& config, const Runtime& runtime, Use use)
    : config_(config),
      spec_(config),
      runtime_(with_bounded_experts(runtime, config)),
      stages_(split_into_stages(config, Workload(config, false), runtime.mesh.pipeline->size())),
      placements_(spec_.blocks.size(),
                  Placement(config.moe.num_experts, runtime.mesh.expert_group->size())),
      parameters_(spec_.parameters_of(part()), storage_for(use)),
      gathered_(std::make_unique<GatheredUnits>(parameters_, runtime_)),
      dispatchers_(make_dispatchers()),
      transformer_(spec_,
                   {.parameters = parameters_,
                    .kernels = runtime_.kernels,
                    .dispatchers = dispatchers_,
                    .repeatable = runtime.reproducible && use != Use::inference},
                   part()) {
  kernels_description_ = concat(is_tuned() ? "tuned " : "", runtime_.kernels.name, " kernels");
  if (use == Use::inference) return;
  if (!is_tuned() && runtime.reproducible) {
    reject("parallel.reproducible needs the tuned kernels, which do not start on this GPU");
  }
  if (is_tuned() && !runtime.device.location().is_cpu())
    kernels_description_ += choose_gpu_paths(use == Use::ragged_training);
}

Storage ShardedModel::storage_for(Use use) const {
  const Mesh& mesh = runtime_.mesh;
  const auto slice_in = [&](const Communicator& replicas) {
    return config_.parallel.shard_weights ? BucketSlice{replicas.rank(), replicas.size()}
                                          : BucketSlice{};
  };
  return {.device = runtime_.device.location(),
          .compute_type = runtime_.compute_type,
          .experts =
              std::vector(placements_.size(), placements_[0].experts_of(mesh.expert_group->rank())),
          .trainable = use != Use::inference,
          .divisible_by = std::max(mesh.dense_replicas->size(), mesh.tied_replicas->size()),
          .has_exact_gradients = runtime_.reproducible,
          .of_matrices = slice_in(*mesh.dense_replicas),
          .of_experts = slice_in(*mesh.expert_replicas)};
}

std::vector<Action> ShardedModel::schedule(int64_t micro_batches, bool is_training) const {
  const Mesh& mesh = runtime_.mesh;
  const StagePlace place{.part = part(),
                         .stage = mesh.stage_index,
                         .stages = mesh.pipeline->size(),
                         .expert_group = mesh.expert_group->size(),
                         .dense_replicas = mesh.dense_replicas->size()};
  return make_schedule(schedule_options(config_, place, micro_batches, is_training));
}

SharedDispatcher ShardedModel::dispatcher_for(const Placement& placement) const {
  return make_dispatcher(runtime_.mesh, placement, runtime_.kernels.rows,
                         runtime_.device.location(), runtime_.reproducible);
}

std::vector<SharedDispatcher> ShardedModel::make_dispatchers() const {
  std::vector<SharedDispatcher> dispatchers(spec_.blocks.size());
  for (const int64_t layer : spec_.moe_layers) {
    if (part().has_layer(layer)) dispatchers[layer] = dispatcher_for(placements_[layer]);
  }
  return dispatchers;
}

HostWait ShardedModel::host_wait() const {
  for (int64_t layer = part().first_layer; layer < part().end_layer; ++layer) {
    const HostWait wait = transformer_.block(layer).feed_forward().host_wait(micro_batch_tokens());
    if (wait != HostWait::none) return wait;
  }
  return HostWait::none;
}

// A code path that fails does so here, before the first step, so that every step takes the same
// one. Each distinct mixer is tried once.
std::string ShardedModel::choose_gpu_paths(bool is_ragged) const {
  std::string back_ends;
  const auto first = spec_.blocks.begin() + part().first_layer;
  for (auto block = first; block != spec_.blocks.begin() + part().end_layer; ++block) {
    if (std::ranges::find(first, block, block->mixer, &BlockSpec::mixer) != block) continue;
    const Mixer* mixer = transformer_.block(block - spec_.blocks.begin()).mixer();
    const std::string name = mixer ? mixer->choose_back_end(micro_batch_tokens(), is_ragged) : "";
    if (back_ends.find(name) == std::string::npos)
      back_ends += (back_ends.empty() ? "" : " and ") + name;
  }
  const char* library =
      host_wait() == HostWait::none ? "grouped products" : "a product for each expert";
  return concat(", with ", back_ends, back_ends.empty() ? "" : " attention and ",
                runtime_.gpu.fuses(Fusable::experts) ? "CUTLASS experts" : library,
                runtime_.gpu.fuses(Fusable::head) ? ", and a CUTLASS head" : "");
}

void ShardedModel::place_experts(const std::vector<Placement>& placements, const Fill& fill) {
  for (const int64_t layer : spec_.moe_layers) {
    const Placement& after = placements[layer];
    const Placement before = std::exchange(placements_[layer], after);
    if (after == before || !part().has_layer(layer)) continue;
    parameters_.replace_experts(
        layer, after.experts_of(runtime_.mesh.expert_group->rank()),
        [&](const Bucket& old, const Bucket& fresh) { fill(old, fresh, before, after); });
    dispatchers_[layer] = dispatcher_for(after);
  }
}

Totals ShardedModel::make_totals(int64_t objective_metrics) const {
  return {std::ssize(spec_.blocks), config_.moe.num_experts, runtime_.device.location(),
          objective_metrics};
}

int64_t ShardedModel::micro_batch_tokens() const { return tokens_per_micro_batch(config_); }

}  // namespace conclave
