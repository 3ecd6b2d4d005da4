#include "parallel/estimate/lending.h"

#include <numeric>

#include "parallel/estimate/step_time.h"
#include "parallel/experts/copies.h"

namespace conclave {
namespace {

constexpr double usual_imbalance = 1.1;  // of routing that a balance loss keeps nearly even

// In one layer and step, over one expert group.
double choices_of_a_group(const Config& config, const JobShape& job) {
  return static_cast<double>(config.step_tokens() * config.moe.top_k) /
         static_cast<double>(job.expert_replicas());
}

}  // namespace

double cost_of_a_copy(const Config& config, const JobShape& job, const Workload& workload) {
  if (config.parallel.spare_experts >= 0) return 0;
  const UnitLoad& layer = *std::ranges::find_if(workload.units, &UnitLoad::is_moe);
  const Rates rates = nominal_rates(job.on_gpu);
  const LinkRate& link =
      job.expert_group > job.ranks_per_host ? rates.between_hosts : rates.within_host;
  const double element = job.element_bytes();
  const double rounds =
      ceil_div(config.step_sequences(), config.train.micro_batch_size * job.data_parallel());
  // Its trained weights and their gradient travel once, and each pass reads all its weights.
  const double all_experts =
      layer.trained.experts * (element + gradient_bytes(config)) / link.bytes_per_second +
      2 * rounds * layer.held_bytes(element).experts / rates.compute.memory_bytes;
  const double row =
      layer.cost.flops.routed_experts / rates.compute.expert_flops / config.moe.top_k;
  return all_experts / config.moe.num_experts / row;
}

int64_t wanted_slots(const Config& config, const JobShape& job, const Workload& workload) {
  if (job.expert_group == 1) return 0;
  if (config.parallel.spare_experts >= 0) return config.parallel.spare_experts;
  const double mean = choices_of_a_group(config, job) / static_cast<double>(job.expert_group);
  if (mean < cost_of_a_copy(config, job, workload)) return 0;
  return std::max<int64_t>(2, config.moe.num_experts / job.expert_group / 8);
}

Lending estimate_lending(const Config& config, const JobShape& job, const Workload& workload) {
  if (job.expert_group == 1) return {};
  if (workload.expert_loads.empty()) return {.imbalance = usual_imbalance};
  const Placement placement(config.moe.num_experts, static_cast<int>(job.expert_group));
  const CopyRules rules{job.spare_experts, cost_of_a_copy(config, job, workload)};
  const auto layers = static_cast<double>(workload.expert_loads.size());
  Lending lending{.imbalance = 0};
  for (std::vector<int64_t> loads : workload.expert_loads) {
    const double scale = choices_of_a_group(config, job) /
                         static_cast<double>(std::reduce(loads.begin(), loads.end()));
    for (int64_t& load : loads) load = std::llround(std::ceil(static_cast<double>(load) * scale));
    const Copies copies = choose_copies(placement, loads, {}, rules);
    const double imbalance =
        static_cast<double>(Holdings(placement, copies).divide(loads).busiest() *
                            job.expert_group) /
        static_cast<double>(std::reduce(loads.begin(), loads.end()));
    lending.imbalance += imbalance / layers;
    lending.worst_imbalance = std::max(lending.worst_imbalance, imbalance);
    lending.copies += static_cast<double>(copies.size()) / layers / job.expert_group;
  }
  return lending;
}

}  // namespace conclave
