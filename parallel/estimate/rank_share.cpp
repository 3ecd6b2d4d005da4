#include "parallel/estimate/rank_share.h"

#include "core/util/portable.h"
#include "parallel/estimate/lending.h"

namespace conclave {
namespace {

void add_parameters(const JobShape& job, const Workload& workload, RankShare& share) {
  const ModelPart& part = share.schedule.part;
  UpdateLoad update;
  const auto add = [&](const UnitLoad& load) {
    share.held_bytes += load.held_bytes(job.element_bytes());
    share.trained += load.trained;
    update += load.update;
    share.flops += load.cost.flops;
    share.moe_layers += load.is_moe ? 1 : 0;
    share.exchanged += load.cost.exchanged;
  };
  for (int64_t unit = 0; unit < std::ssize(workload.units); ++unit) {
    if (part.has_unit(unit) && (part.lent_head == 0 || unit + 1 < std::ssize(workload.units)))
      add(workload.units[unit]);
  }
  if (job.stages == 1) {
    add(workload.tied);
  } else if (part.has_embedding() || part.has_head) {
    const UnitLoad& head = workload.units.back();
    share.tied =
        part.lent_head > 0 && workload.tied.held_bytes(1).total() == 0 ? head : workload.tied;
    if (part.lent_head > 0) {
      const double own = part.has_head ? 1 - part.lent_head : part.lent_head;
      share.flops.head = std::llround(own * head.cost.flops.head);
    }
  }
  // Two stages' ranks share the state of tied embeddings.
  const auto own_part = [&](const Tally& of_stage, const Tally& tied) {
    return Tally{.matrices = (of_stage.matrices + tied.matrices / 2) / job.dense_replicas(),
                 .experts = of_stage.experts * share.expert_share / job.expert_replicas(),
                 .small = of_stage.small / job.dense_replicas()};
  };
  share.optimized = own_part(share.trained, share.tied.trained);
  share.update = {.state = own_part(update.state, share.tied.update.state),
                  .whole = own_part(update.whole, share.tied.update.whole),
                  .flops = own_part(update.flops, share.tied.update.flops)};
  share.held_bytes.experts *= share.expert_share;
  share.trained.experts *= share.expert_share;
}

}  // namespace

std::vector<RankShare> shares_by_stage(const Config& config, const JobShape& job,
                                       const Workload& workload) {
  const TrainConfig& train = config.train;
  const int64_t batch = config.step_sequences();
  const double length = config.sequence_length() / static_cast<double>(job.context);
  const double held = ceil_div(config.moe.num_experts, job.expert_group) /
                      static_cast<double>(config.moe.num_experts);
  const int64_t each_round = train.micro_batch_size * job.data_parallel();
  const auto taken_by_first = [&](int64_t ranks) {
    const int64_t groups = ceil_div(ranks, job.context);
    const int64_t size = train.micro_batch_size * groups;
    const int64_t full_rounds = batch / each_round;
    return length * ranks / groups * (full_rounds * size + std::min(batch % each_round, size));
  };
  const Lending lending = estimate_lending(config, job, workload);
  std::vector<RankShare> shares;
  for (const ModelPart& part : split_into_stages(config, workload, job.stages)) {
    const StagePlace place{.part = part,
                           .stage = std::ssize(shares),
                           .stages = job.stages,
                           .expert_group = job.expert_group,
                           .dense_replicas = job.dense_replicas()};
    const int64_t rounds = ceil_div(batch, each_round);
    shares.push_back({.schedule = schedule_options(config, place, rounds, /*is_training=*/true),
                      .expert_share = held,
                      .micro_batch_tokens = length * std::min(train.micro_batch_size, batch),
                      .tokens = taken_by_first(1),
                      .served_tokens = taken_by_first(job.expert_group) * held,
                      .lending = lending});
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
