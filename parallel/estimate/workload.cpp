#include "parallel/estimate/workload.h"

#include <numeric>

#include "core/model/spec.h"
#include "core/optim/optimizer.h"

namespace conclave {
namespace {

// Updating a parameter is bound by memory, and takes about as long as this many FLOPs of a product.
constexpr double flops_per_update = 1000;
// Sharing the head takes a second copy of it and keeps more micro-batches alive. So it is done only
// if the head is this much of an even stage's work, and the slowest stage gains this factor.
constexpr double large_head = 0.8;
constexpr double least_gain = 1.08;

// The first of `costs` for each stage, when each takes up to `limit`, from the last backwards. The
// first stage's is 0 only if the limit was enough.
std::vector<int64_t> fill_from_last(const std::vector<double>& costs, int64_t stages,
                                    double limit) {
  std::vector<int64_t> firsts(stages);
  int64_t first = std::ssize(costs);
  for (int64_t stage = stages - 1; stage >= 0; --stage) {
    // Each earlier stage must be left at least one.
    for (double sum = 0; first > stage && sum + costs[first - 1] <= limit; --first)
      sum += costs[first - 1];
    firsts[stage] = first;
  }
  return firsts;
}

struct Split {
  std::vector<ModelPart> parts;
  std::vector<double> sums;  // of their costs
};

// `costs` has each block's, and then the head's.
Split split_costs(const std::vector<double>& costs, int64_t stages) {
  double too_little = std::ranges::max(costs);
  double enough = 2 * std::reduce(costs.begin(), costs.end());
  for (int halving = 0; halving < 40; ++halving) {
    const double limit = std::midpoint(too_little, enough);
    if (fill_from_last(costs, stages, limit)[0] == 0) {
      enough = limit;
    } else {
      too_little = limit;
    }
  }
  std::vector<int64_t> firsts = fill_from_last(costs, stages, enough);
  firsts.push_back(std::ssize(costs));
  Split split;
  for (int64_t stage = 0; stage < stages; ++stage) {
    const bool is_last = stage == stages - 1;
    split.parts.push_back({firsts[stage], firsts[stage + 1] - (is_last ? 1 : 0), is_last});
    split.sums.push_back(
        std::reduce(costs.begin() + firsts[stage], costs.begin() + firsts[stage + 1]));
  }
  return split;
}

}  // namespace

Workload::Workload(const Config& config, bool on_gpu) {
  const ModelSpec spec(config);
  const std::vector<Flops> flops = spec.flops_by_unit();
  units.resize(flops.size());
  for (int64_t layer = 0; layer < config.model.num_layers; ++layer) {
    units[layer_unit(layer)].cost = spec.block_cost(layer, on_gpu);
  }
  for (const int64_t layer : spec.moe_layers) units[layer_unit(layer)].is_moe = true;
  for (size_t unit = 0; unit < units.size(); ++unit) units[unit].cost.flops = flops[unit];
  for (const ParameterInfo& info : spec.parameters) {
    if (!info.is_learned) continue;
    const bool is_tied = config.model.tie_embeddings && info.name.starts_with("token_embedding");
    UnitLoad& load = is_tied ? tied : units[info.used_in];
    const auto kind = info.kind == ParameterKind::matrix   ? &Tally::matrices
                      : info.kind == ParameterKind::expert ? &Tally::experts
                                                           : &Tally::small;
    if (info.format) {
      load.quantised_bytes.*kind += bytes_of(*info.format, info.size());
      continue;
    }
    load.held.*kind += info.size();
    if (info.is_frozen) continue;
    load.trained.*kind += info.size();
    const Optimizer& optimizer = optimizer_named(info.optimizer);
    load.update.state.*kind += info.size() * std::ssize(optimizer.state_prefixes());
    if (!optimizer.needs_whole_matrices()) continue;
    load.update.whole.*kind += info.size();
    const double count = info.kind == ParameterKind::expert ? info.shape[0] : 1;
    for (const int64_t rows : info.projections)
      load.update.flops.*kind += count * optimizer.matrix_flops(rows, info.shape.back());
  }
}

std::vector<ModelPart> split_into_stages(const Config& config, const Workload& workload,
                                         int64_t stages) {
  const int64_t layers = config.model.num_layers;
  const auto tokens = static_cast<double>(config.step_tokens());
  std::vector<double> costs(layers + 1);  // each block's, and the head's
  for (int64_t unit = 0; unit <= layer_unit(layers); ++unit) {
    const UnitLoad& load = workload.units[unit];
    const bool is_block = unit > 0 && unit <= layers;
    const double again = is_block && config.train.recompute ? 4.0 / 3 : 1;
    const double updated =
        load.trained.total() + (is_block ? 0 : workload.tied.trained.total() / 2);
    costs[std::max<int64_t>(0, unit - 1)] += tokens * again * load.cost.flops.total() +
                                             flops_per_update * updated + load.update.flops.total();
  }
  const double head = costs.back();
  const Split whole = split_costs(costs, stages);
  // The teacher's results stay on the last stage.
  if (stages == 1 || config.trains_by(ObjectiveChoice::distill) ||
      head < large_head * std::reduce(costs.begin(), costs.end()) / stages)
    return whole.parts;
  costs.front() += head / 2;
  costs.back() = head / 2;
  Split shared = split_costs(costs, stages);
  const double shift =
      std::clamp((shared.sums.back() - shared.sums.front()) / 2, -head / 4, head / 4);
  shared.sums.front() += shift;
  shared.sums.back() -= shift;
  if (std::ranges::max(shared.sums) * least_gain > std::ranges::max(whole.sums)) return whole.parts;
  for (ModelPart& part : shared.parts) part.lent_head = 0.5 + shift / head;
  return shared.parts;
}

}  // namespace conclave
