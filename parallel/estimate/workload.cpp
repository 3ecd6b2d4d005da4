#include "parallel/estimate/workload.h"

#include <numeric>

#include "core/model/spec.h"
#include "core/optim/optimizer.h"

namespace conclave {
namespace {

// Updating a parameter is bound by memory, and takes about as long as this many FLOPs of a product.
constexpr double flops_per_update = 1000;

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
  const auto tokens = static_cast<double>(config.train.batch_size * config.model.context_length);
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
  const std::vector<int64_t> firsts = fill_from_last(costs, stages, enough);
  std::vector<ModelPart> parts;
  for (int64_t stage = 0; stage < stages; ++stage) {
    const bool is_last = stage == stages - 1;
    parts.push_back({firsts[stage], is_last ? layers : firsts[stage + 1], is_last});
  }
  return parts;
}

}  // namespace conclave
