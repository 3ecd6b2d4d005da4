#include "parallel/estimate/rank_share.h"

#include "core/util/portable.h"

namespace conclave {
namespace {

void add_parameters(const JobShape& job, const Workload& workload, RankShare& share) {
  const ModelPart& part = share.schedule.part;
  const auto add = [&](const UnitLoad& load) {
    share.held += load.held;
    share.trained += load.trained;
    for (const auto field : {&MuonLoad::parameters, &MuonLoad::flops}) {
      share.muon.*field += {(load.muon.*field).matrices / job.stage_ranks(),
                            (load.muon.*field).experts * share.expert_share / job.replicas()};
    }
    share.flops += load.cost.flops;
    share.moe_layers += load.is_moe ? 1 : 0;
  };
  for (int64_t unit = 0; unit < std::ssize(workload.units); ++unit) {
    if (part.has_unit(unit)) add(workload.units[unit]);
  }
  if (job.stages == 1) {
    add(workload.tied);
  } else if (part.has_embedding() || part.has_head) {
    share.tied = workload.tied;
  }
  share.held.experts *= share.expert_share;
  share.trained.experts *= share.expert_share;
  share.optimized = {
      .matrices = (share.trained.matrices + share.tied.trained.matrices / 2) / job.stage_ranks(),
      .experts = share.trained.experts / job.replicas(),
      .small = share.trained.small / job.stage_ranks()};
}

}  // namespace

std::vector<RankShare> shares_by_stage(const Config& config, const JobShape& job,
                                       const Workload& workload) {
  const TrainConfig& train = config.train;
  const double length = config.model.context_length;
  const double held = ceil_div(config.moe.num_experts, job.expert_group) /
                      static_cast<double>(config.moe.num_experts);
  const int64_t each_round = train.micro_batch_size * job.stage_ranks();
  const auto taken_by_first = [&](int64_t ranks) {
    const int64_t size = train.micro_batch_size * ranks;
    const int64_t full_rounds = train.batch_size / each_round;
    return length * (full_rounds * size + std::min(train.batch_size % each_round, size));
  };
  std::vector<RankShare> shares;
  for (const ModelPart& part : split_into_stages(config, workload, job.stages)) {
    shares.push_back(
        {.schedule = {.part = part,
                      .micro_batches = ceil_div(train.batch_size, each_round),
                      .recompute = train.recompute,
                      .overlap = config.parallel.overlap,
                      .exchanges_tokens = job.expert_group > 1,
                      .stage = std::ssize(shares),
                      .stages = job.stages,
                      .shards_weights = config.parallel.shard_weights && job.stage_ranks() > 1,
                      .ties_embeddings = config.model.tie_embeddings},
         .expert_share = held,
         .micro_batch_tokens = length * std::min(train.micro_batch_size, train.batch_size),
         .tokens = taken_by_first(1),
         .served_tokens = taken_by_first(job.expert_group) * held});
    add_parameters(job, workload, shares.back());
  }
  return shares;
}

double destinations_reached(const MoeConfig& moe, int64_t destinations) {
  const double used = std::min(destinations, moe.num_experts);
  double missed = 1;
  for (int64_t i = 0; i < moe.top_k; ++i) {
    missed *= std::max(0.0, moe.num_experts * (1 - 1 / used) - i) / (moe.num_experts - i);
  }
  return std::min(used * (1 - missed), std::ceil(used / moe.num_groups) * moe.top_groups);
}

}  // namespace conclave
