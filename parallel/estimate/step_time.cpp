#include "parallel/estimate/step_time.h"

#include <algorithm>

#include "parallel/estimate/traffic.h"

namespace conclave {
namespace {

constexpr double hidden_share = 0.7;  // of communication, when there is compute to hide it
constexpr double exchanges_per_layer = 9;
constexpr double context_exchanges_per_layer = 5;
// The router's fixed cost for a token equals that of scoring this many more experts.
constexpr double router_overhead = 32;

struct Work {
  ComputeRates amounts;  // per step; `memory_bytes` is what the optimizer reads and writes
  double expert_bytes;   // each round reads the experts twice, and adds to their gradients
};

Work count_work(const Config& config, const RankShare& share) {
  const Flops& flops = share.flops;
  const double again = config.train.recompute ? 4.0 / 3 : 1;
  // Routed experts recompute only their up projection.
  const double routed_again = 1 + (again - 1) * (is_gated(config.moe.activation) ? 2.0 / 3 : 0.5);
  const double stream = share.tokens * share.layers() * config.model.emb_dim * again;
  const double gradient = gradient_bytes(config);
  // Sharded gradients are cleared and summed again in every round.
  const double held = (share.trained.total() + share.tied.trained.total()) *
                      (share.schedule.shards_weights ? share.rounds() : 1);
  return {{.attention_flops = share.tokens * flops.attention * again,
           .expert_flops = share.served_tokens * flops.routed_experts * routed_again +
                           share.tokens * flops.shared_experts * again,
           .head_flops = share.tokens * flops.head,
           .router_flops = share.tokens * flops.router * again + 6 * router_overhead * stream,
           .activations = stream,
           .memory_bytes = share.optimized.total() * (24 + 2 * gradient) + held * gradient},
          share.rounds() * 2 * (share.held_bytes.experts + share.trained.experts * gradient)};
}

struct StageTime {
  double passes;  // forward and backward
  double update;
  double communication;
  double exposed;  // the part of that which no compute hides
};

StageTime time_stage(const Config& config, const JobShape& job, const RankShare& share,
                     const Rates& all_rates) {
  const auto& [rates, within_host, between_hosts] = all_rates;
  const auto [amounts, expert_bytes] = count_work(config, share);
  const double experts =
      amounts.expert_flops / rates.expert_flops + expert_bytes / rates.memory_bytes;
  const double passes =
      experts * share.lending.imbalance +
      amounts.attention_flops / rates.attention_flops * head_imbalance(config, job) +
      amounts.head_flops / rates.head_flops + amounts.router_flops / rates.router_flops +
      amounts.activations / rates.activations;
  const double update =
      amounts.memory_bytes / rates.memory_bytes + share.update.flops.total() / rates.head_flops;
  if (job.ranks == 1) return {passes, update, 0, 0};

  const Traffic traffic = estimate_traffic(config, job, share);
  const double rounds = share.rounds();
  const LinkRate& of_tokens = job.expert_group > job.ranks_per_host ? between_hosts : within_host;
  const double exchanges =
      (job.expert_group > 1 ? exchanges_per_layer * share.moe_layers * rounds : 0) +
      (job.context > 1 ? context_exchanges_per_layer * share.layers() * rounds : 0);
  const double communication =
      std::max<int64_t>(0, traffic.total() - traffic.between_hosts) / within_host.bytes_per_second +
      traffic.between_hosts / between_hosts.bytes_per_second +
      exchanges * of_tokens.latency_seconds;
  // All-to-alls overlap with the other micro-batches. Unless they are sharded, gradients and
  // weights overlap with only one micro-batch's passes. A stage waits for what its neighbours send,
  // and a context group for its heads.
  const double per_byte = communication / std::max<int64_t>(1, traffic.total());
  const double hidden = (rounds > 1 ? std::min(per_byte * traffic.tokens, passes) : 0) +
                        std::min(per_byte * (traffic.gradients + traffic.weights + traffic.copies),
                                 passes / (share.schedule.shards_weights ? 1 : rounds));
  return {passes, update, communication,
          communication - (config.parallel.overlap ? hidden_share * std::min(hidden, passes) : 0)};
}

}  // namespace

Rates nominal_rates(bool on_gpu) {
  if (on_gpu) return {{4e14, 4e14, 4e14, 3e13, 3e10, 2e12}, {3e11, 2e-5}, {3.5e10, 3e-5}};
  return {{1e11, 1e11, 1e11, 5e10, 3e8, 1e10}, {4e9, 1e-5}, {1e9, 1e-4}};
}

ComputeRates find_rates(const Config& config, const JobShape& job,
                        const std::array<double, phase_names.size()>& seconds) {
  const auto in = [&](Phase phase) { return seconds[static_cast<size_t>(phase)]; };
  ComputeRates amounts{};  // this and the next are means over the stages, as `seconds` is
  double expert_bytes = 0;
  double update_flops = 0;  // they are taken to run at the head's rate
  for (const RankShare& share : shares_by_stage(config, job, Workload(config, job.on_gpu))) {
    const Work work = count_work(config, share);
    for (const auto& [name, field] : rate_names) amounts.*field += work.amounts.*field / job.stages;
    expert_bytes += work.expert_bytes / job.stages;
    update_flops += share.update.flops.total() / job.stages;
  }
  const double updating = in(Phase::optimizer) + in(Phase::gradient_sync);
  const double on_matrices = update_flops / amounts.head_flops * in(Phase::head);
  const double memory = amounts.memory_bytes / std::max(updating - on_matrices, updating / 20);
  const double multiplying =
      std::max(in(Phase::experts)-expert_bytes / memory, in(Phase::experts) / 2);
  return {.attention_flops = amounts.attention_flops / in(Phase::attention),
          .expert_flops = amounts.expert_flops / multiplying,
          .head_flops = amounts.head_flops / in(Phase::head),
          .router_flops = amounts.router_flops / in(Phase::router),
          .activations =
              amounts.activations / (in(Phase::dispatch) + in(Phase::combine) + in(Phase::step)),
          .memory_bytes = memory};
}

StepTime estimate_step_time(const Config& config, const JobShape& job,
                            const std::vector<RankShare>& stages, const Rates& rates) {
  StageTime slowest{};
  double all_passes = 0;
  const auto total = [](const StageTime& time) { return time.passes + time.update + time.exposed; };
  for (const RankShare& share : stages) {
    const StageTime time = time_stage(config, job, share, rates);
    slowest = std::ranges::max(time, slowest, {}, total);
    all_passes += time.passes;
  }
  // The slowest stage idles while one micro-batch passes through the others. Deferred weight
  // gradients fill up to two thirds of that, if there are enough of them.
  const double rounds = stages[0].rounds();
  const bool defers = stages.back().schedule.weight_lag() > 0 && !config.lora.is_on();
  const double filled = defers ? (rounds >= 2.0 * job.stages ? 2.0 : 1.0) / 3 : 0;
  // A shared head is no part of the way through the stages.
  const Flops& flops = stages.back().flops;
  const double in_layers =
      stages[0].schedule.shares_head() ? 1 - flops.head / static_cast<double>(flops.total()) : 1;
  const double bubble = (all_passes - slowest.passes) / rounds * (1 - filled) * in_layers;
  return {slowest.passes + slowest.update, slowest.communication, total(slowest) + bubble};
}

}  // namespace conclave
