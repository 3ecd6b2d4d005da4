#include "parallel/train/sharded_model.h"

#include "core/kernels/ops/experts_in_pieces.h"
#include "core/util/error.h"
#include "parallel/estimate/lending.h"

namespace conclave {
namespace {

// Of a micro-batch, on one rank of a context group.
int64_t most_own_tokens(const Config& config, const Runtime& runtime) {
  const int64_t all = config.micro_batch_tokens();
  const int64_t block = std::max<int64_t>(1, runtime.kernels.token_block);
  return std::min(all, ceil_div(ceil_div(all, block), runtime.mesh.context_group->size()) * block);
}

// A rank whose experts serve other ranks may be sent far more than its share of the tokens.
Runtime with_bounded_experts(Runtime runtime, const Config& config) {
  if (runtime.mesh.expert_group->size() > 1) {
    const int64_t share = most_own_tokens(config, runtime) * config.moe.top_k;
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
      parameters_(spec_.parameters_of(part()), storage_for(use)),
      gathered_(std::make_unique<GatheredUnits>(parameters_, runtime_)),
      servers_(make_servers(use)),
      context_(*runtime.mesh.context_group),
      transformer_(spec_,
                   {.parameters = parameters_,
                    .kernels = runtime_.kernels,
                    .dispatchers = servers_->dispatchers(),
                    .repeatable = runtime.reproducible,
                    .expert_copies = servers_->slots(),
                    .context_shares = context_.count()},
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
          .experts = std::vector(spec_.blocks.size(),
                                 Placement(config_.moe.num_experts, mesh.expert_group->size())
                                     .experts_of(mesh.expert_group->rank())),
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
  ScheduleOptions options = schedule_options(config_, place, micro_batches, is_training);
  if (is_training && servers_->slots()) options.lent_layers = spec_.moe_layers;
  return make_schedule(options);
}

std::unique_ptr<ExpertServers> ShardedModel::make_servers(Use use) const {
  const Mesh& mesh = runtime_.mesh;
  const bool lends = use != Use::inference && mesh.expert_group->size() > 1;
  CopyRules rules{.slots = lends ? runtime_.spare_experts : 0, .hosts = mesh.group_hosts};
  if (lends) {
    const bool on_gpu = !runtime_.device.location().is_cpu();
    const JobShape job{.ranks = mesh.world->size(),
                       .expert_group = mesh.expert_group->size(),
                       .stages = mesh.pipeline->size(),
                       .context = mesh.context_group->size(),
                       .ranks_per_host = std::ranges::count(mesh.group_hosts, mesh.group_hosts[0]),
                       .bf16 = runtime_.compute_type == at::kBFloat16,
                       .on_gpu = on_gpu};
    // Recomputation dispatches every choice twice.
    rules.cost =
        cost_of_a_copy(config_, job, Workload(config_, on_gpu)) * (config_.train.recompute ? 2 : 1);
  }
  const int64_t block = runtime_.kernels.token_block;
  return std::make_unique<ExpertServers>(
      spec_, part(), parameters_, runtime_, rules,
      block > 0 ? ceil_div(most_own_tokens(config_, runtime_), block) : 0);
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
    const Placement before = servers_->placements()[layer];
    if (after == before) continue;
    servers_->place(layer, after);
    if (!part().has_layer(layer)) continue;
    parameters_.replace_experts(
        layer, after.experts_of(runtime_.mesh.expert_group->rank()),
        [&](const Bucket& old, const Bucket& fresh) { fill(old, fresh, before, after); });
  }
}

Totals ShardedModel::make_totals(int64_t objective_metrics) const {
  return {std::ssize(spec_.blocks), config_.moe.num_experts, runtime_.device.location(),
          objective_metrics};
}

int64_t ShardedModel::micro_batch_tokens() const { return config_.micro_batch_tokens(); }

Batch ShardedModel::share_of(const Batch& whole) const {
  return own_share(whole, context_.count() > 1 ? &context_ : nullptr, runtime_.kernels.token_block);
}

}  // namespace conclave
