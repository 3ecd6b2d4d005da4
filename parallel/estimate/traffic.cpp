#include "parallel/estimate/traffic.h"

#include "core/util/portable.h"

namespace conclave {
namespace {

// Of one kind of parameter, over the ranks that share it.
struct Ring {
  double gradients;
  double weights;
  double crossing;
};

}  // namespace

Traffic estimate_traffic(const Config& config, const JobShape& job, const RankShare& share) {
  const MoeConfig& moe = config.moe;
  const ScheduleOptions& schedule = share.schedule;
  // Each pass has a dispatch and a combine, and recomputation adds one more dispatch.
  const double each_destination = share.tokens * share.moe_layers *
                                  (moe.latent_dim > 0 ? moe.latent_dim : config.model.emb_dim) *
                                  job.element_bytes();
  const auto token_bytes = [&](int64_t destinations) {
    const double out = destinations_reached(moe, destinations);
    const double back = config.parallel.reproducible ? moe.top_k : out;
    return each_destination * (1 - 1.0 / destinations) *
           ((config.train.recompute ? 3 : 2) * out + 2 * back);
  };
  const int64_t group_hosts = ceil_div(job.expert_group, job.ranks_per_host);
  const double crossing_tokens = config.parallel.reproducible && group_hosts > 1
                                     ? token_bytes(job.expert_group) * (1 - 1.0 / group_hosts)
                                     : token_bytes(group_hosts);

  // Sharded weights are gathered for each forward and each backward sweep, frozen or not.
  const double sweeps =
      schedule.interleaves() && job.stages == 1 ? std::ceil(share.rounds() / 2) : share.rounds();
  Ring all{};
  const auto add_ring = [&](double held_bytes, double trained, double element, bool is_sharded,
                            int64_t ranks, int64_t per_host) {
    const double others = 1 - 1.0 / ranks;
    const double gradients = others * trained * gradient_bytes(config) * (is_sharded ? sweeps : 1);
    const double weights = others * (is_sharded ? 2 * sweeps * held_bytes : element * trained);
    all.gradients += gradients;
    all.weights += weights;
    // A ring of ranks crosses out of each host once, so the host's ranks share that traffic.
    if (ranks > per_host) all.crossing += (gradients + weights) / per_host;
  };
  const double element = job.element_bytes();
  const int64_t per_host = job.ranks_per_host;
  add_ring(share.held_bytes.matrices, share.trained.matrices, element, schedule.shards_weights,
           job.dense_replicas(), per_host);
  add_ring(share.held_bytes.experts, share.trained.experts, element, schedule.shards_weights,
           job.expert_replicas(), ceil_div(per_host, job.expert_group));
  add_ring(0, share.trained.small, 4, false, job.dense_replicas(), per_host);
  add_ring(0, share.tied.trained.matrices, element, false, 2 * job.dense_replicas(),
           job.ranks > per_host ? std::min(per_host, job.dense_replicas()) : per_host);
  // At most, each dense matrix that is updated whole goes to another rank and back, in bf16.
  const double directions = 4 * share.update.whole.matrices * (1 - 1.0 / job.dense_replicas());
  all.gradients += directions;
  if (job.dense_replicas() > per_host) all.crossing += directions;

  const double neighbours =
      (schedule.part.has_embedding() ? 0 : 1) + (schedule.part.has_head ? 0 : 1);
  const bool is_at_end = schedule.part.has_embedding() || schedule.part.has_head;
  const double lent = is_at_end ? schedule.part.lent_head * element : 0;
  const double stream = share.tokens * config.model.emb_dim * (neighbours * (element + 4) + lent);
  const double context = share.tokens * share.exchanged * element * (1 - 1.0 / job.context) *
                         (config.train.recompute ? 3 : 2);
  const double copies = share.lending.copies * share.trained.experts /
                        (share.expert_share * moe.num_experts) * (element + gradient_bytes(config));
  return {.tokens = whole_bytes(token_bytes(job.expert_group)),
          .gradients = whole_bytes(all.gradients),
          .weights = whole_bytes(all.weights),
          .stages = whole_bytes(stream),
          .context = whole_bytes(context),
          .copies = whole_bytes(copies),
          .between_hosts =
              whole_bytes(crossing_tokens + all.crossing + (job.ranks > per_host ? stream : 0) +
                          (context * (1 - 1.0 / ceil_div(job.context, per_host))))};
}

}  // namespace conclave
