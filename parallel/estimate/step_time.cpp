#include "parallel/estimate/step_time.h"

#include <algorithm>

#include "core/model/spec.h"

namespace conclave {
namespace {

constexpr double hidden_share = 0.7;  // of communication, when there is compute to hide it
constexpr double uneven_load = 1.1;   // the busiest rank of an expert group, over the mean
constexpr double exchanges_per_layer = 9;
// The router's fixed cost for a token equals that of scoring this many more experts.
constexpr double router_overhead = 32;

struct Work {
  ComputeRates amounts;  // per step; `memory_bytes` is what the optimizer reads and writes
  double expert_bytes;   // each round reads the experts twice, and adds to their gradients
};

Work count_work(const Config& config, const JobShape& job) {
  const RankShare share(config, job);
  const Flops flops = ModelSpec(config).flops_per_token();
  const double again = config.train.recompute ? 4.0 / 3 : 1;
  const double stream = share.tokens * config.model.num_layers * config.model.emb_dim * again;
  const double gradient = config.parallel.reproducible ? 8 : 4;
  const double held = share.trained_dense + share.trained_experts;
  return {{.attention_flops = share.tokens * flops.attention * again,
           .expert_flops =
               (share.served_tokens * flops.routed_experts + share.tokens * flops.shared_experts) *
               again,
           .head_flops = share.tokens * flops.head,
           .router_flops = share.tokens * flops.router * again + 6 * router_overhead * stream,
           .activations = stream,
           .memory_bytes = share.optimized_parameters * (24 + 2 * gradient) + held * gradient},
          share.rounds * 2 *
              (share.expert_parameters * job.element_bytes() + share.trained_experts * gradient)};
}

}  // namespace

ComputeRates find_rates(const Config& config, const JobShape& job,
                        const std::array<double, phase_names.size()>& seconds) {
  const auto in = [&](Phase phase) { return seconds[static_cast<size_t>(phase)]; };
  const auto [amounts, expert_bytes] = count_work(config, job);
  const double memory = amounts.memory_bytes / (in(Phase::optimizer) + in(Phase::gradient_sync));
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

StepTime estimate_step_time(const Config& config, const JobShape& job, const ComputeRates& rates,
                            const LinkRate& within_host, const LinkRate& between_hosts) {
  const auto [amounts, expert_bytes] = count_work(config, job);
  const double experts =
      amounts.expert_flops / rates.expert_flops + expert_bytes / rates.memory_bytes;
  const double passes =
      experts * (job.expert_group > 1 ? uneven_load : 1) +
      amounts.attention_flops / rates.attention_flops + amounts.head_flops / rates.head_flops +
      amounts.router_flops / rates.router_flops + amounts.activations / rates.activations;
  const double compute = passes + amounts.memory_bytes / rates.memory_bytes;
  if (job.ranks == 1) return {compute, 0, compute};

  const Traffic traffic = estimate_traffic(config, job);
  const double rounds = RankShare(config, job).rounds;
  const LinkRate& of_tokens = job.expert_group > job.ranks_per_host ? between_hosts : within_host;
  const double exchanges =
      job.expert_group > 1 ? exchanges_per_layer * std::ssize(ModelSpec(config).moe_layers) * rounds
                           : 0;
  double communication = (traffic.total() - traffic.between_hosts) / within_host.bytes_per_second +
                         exchanges * of_tokens.latency_seconds;
  if (traffic.between_hosts > 0)
    communication += traffic.between_hosts / between_hosts.bytes_per_second;
  // All-to-alls overlap with the other micro-batches. Gradients and weights overlap with only one
  // micro-batch's passes.
  const double tokens = communication * traffic.tokens / traffic.total();
  const double hidden = (rounds > 1 ? std::min(tokens, passes) : 0) +
                        std::min(communication - tokens, passes / rounds);
  return {compute, communication,
          compute + communication -
              (config.parallel.overlap ? hidden_share * std::min(hidden, passes) : 0)};
}

}  // namespace conclave
