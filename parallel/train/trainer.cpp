// What the trainer does around its steps. The step itself is in step.cpp.

#include "parallel/train/trainer.h"

#include <set>

#include "core/optim/lr_schedule.h"

namespace conclave {
namespace {

// The checkpoint's placements, if they give an expert to every rank of a group of this size.
std::optional<std::vector<Placement>> stored_placements(const Manifest& manifest, int ep_size) {
  std::vector<Placement> placements;
  for (const std::vector<int64_t>& owners : manifest.placement) {
    const std::set used(owners.begin(), owners.end());
    if (std::ssize(used) != ep_size || *used.rbegin() != ep_size - 1) return {};
    placements.emplace_back(owners, ep_size);
  }
  return placements;
}

}  // namespace

Trainer::Trainer(const Config& config, const Runtime& runtime, const BatchSource& data)
    : config_(config),
      mesh_(runtime.mesh),
      model_(config, runtime,
             data.is_ragged() ? ShardedModel::Use::ragged_training : ShardedModel::Use::training),
      objective_(make_objective(config)),
      optimizer_(config, model_.runtime()),
      store_(model_.parameters(), model_.runtime(), optimizer_),
      loader_(config, runtime, data, std::ssize(model_.spec().moe_layers), objective_->has_noise()),
      schedule_(model_.schedule(std::ssize(loader_.micro_batches()), /*is_training=*/true)),
      totals_(model_.make_totals(std::ssize(objective_->metric_names()))),
      grad_norm_(allocate(totals_.all, {}, at::kFloat)),
      skips_(allocate(totals_.all, {2}, at::kLong).zero_()) {
  for (const int64_t layer : model_.spec().moe_layers) {
    if (!model_.part().has_layer(layer)) continue;
    const RouterState router(model_.spec().moe(layer), BlockNames(layer).feed_forward,
                             model_.parameters());
    if (router.needs_updates()) routers_.emplace(layer, router);
  }
}

void Trainer::start_from(const TensorSource& weights) {
  load_frozen(weights);
  store_.load_weights(weights);
}

void Trainer::resume_from(const Checkpoint& checkpoint) {
  if (const auto stored = stored_placements(checkpoint.manifest(), mesh_.expert_group->size())) {
    place_experts(*stored);
    restore_copies(checkpoint.manifest().copies);
  }
  store_.load_weights(checkpoint);
  store_.load_optimizer_state(checkpoint);
  progress_ = checkpoint.manifest().progress;
}

// It uses one step's load, not a running average, so that a resumed run makes the same moves.
bool Trainer::rebalance() {
  const int ep_size = mesh_.expert_group->size();
  if (ep_size == 1 || config_.moe.num_experts <= ep_size) return false;
  const std::vector<int64_t>& layers = model_.spec().moe_layers;
  const std::vector<std::vector<int64_t>> loads = metrics().expert_tokens;
  std::vector<Placement> wanted = model_.placements();
  for (const ModelPart& stage : model_.stages()) {
    const int64_t first = std::ranges::lower_bound(layers, stage.first_layer) - layers.begin();
    const int64_t end = std::ranges::lower_bound(layers, stage.end_layer) - layers.begin();
    if (first == end) continue;
    const std::vector<Placement> present = model_.spec().of_moe_layers(wanted);
    const std::vector<Placement> proposed =
        rebalance_experts({present.begin() + first, present.begin() + end},
                          {loads.begin() + first, loads.begin() + end});
    for (int64_t i = first; i < end; ++i) wanted[layers[i]] = proposed[i - first];
  }
  if (wanted == model_.placements()) return false;
  place_experts(wanted);
  return true;
}

void Trainer::place_experts(const std::vector<Placement>& placements) {
  model_.place_experts(placements, std::bind_front(&ParameterStore::move_experts, &store_));
}

std::vector<int64_t> Trainer::list_copies() const {
  std::vector<int64_t> listed;
  for (const auto& [layer, copies] : model_.servers().copies()) {
    for (const auto& [rank, slot, expert] : copies) {
      if (rank == mesh_.expert_group->rank())
        listed.insert(listed.end(), {mesh_.world->rank(), layer, slot, expert});
    }
  }
  return listed;
}

void Trainer::restore_copies(const std::vector<int64_t>& listed) {
  const std::vector<int>& members = mesh_.group_ranks;
  std::map<int64_t, Copies> copies;
  for (size_t i = 0; i + 4 <= listed.size(); i += 4) {
    const auto member = std::ranges::find(members, listed[i]);
    if (member != members.end())
      copies[listed[i + 1]].push_back({member - members.begin(), listed[i + 2], listed[i + 3]});
  }
  model_.servers().restore(copies);
}

Skips Trainer::skips() const {
  const Tensor counts = skips_.cpu();
  return {pointer<int64_t>(counts)[0], pointer<int64_t>(counts)[1]};
}

StepMetrics Trainer::metrics() const {
  const Totals sums = model_.make_totals(totals_.of_objective.numel());
  sums.all.copy_(totals_.all);
  mesh_.world->all_reduce(sums.all)->wait();
  const auto most_on_any_rank = [&](const auto& own) {
    const Tensor all = sums.all.new_zeros({mesh_.world->size()});
    all[mesh_.world->rank()].fill_(own);
    mesh_.world->all_reduce(all)->wait();
    return all.max().item<double>();
  };
  const double imbalance = most_on_any_rank(model_.servers().imbalance());
  const TokenCounts tokens = loader_.step_tokens();
  const auto calls = static_cast<double>(loader_.router_calls());
  const int64_t moe_layers = std::ssize(model_.spec().moe_layers);
  const Tensor losses = sums.router_losses.cpu();
  const Tensor entropies = losses.select(1, 2).mul(moe_layers).div(calls).contiguous();
  const auto mean = [&](const Tensor& sum, int64_t terms) {
    return sum.item<double>() / static_cast<double>(terms);
  };
  std::map<std::string, double> of_objective;
  for (int64_t i = 0; const std::string& name : objective_->metric_names())
    of_objective[name] = mean(sums.of_objective[i++], objective_->terms_in(tokens));
  if (config_.trains_by(ObjectiveChoice::grpo))
    of_objective["log_prob_gap"] = most_on_any_rank(loader_.log_prob_gap());
  const auto own_loss = of_objective.extract("loss");
  return {.loss = own_loss ? own_loss.mapped() : mean(sums.cross_entropy, tokens.trained),
          .of_objective = of_objective,
          .balance_loss = losses.sum(0)[0].item<double>() / calls,
          .z_loss = losses.sum(0)[1].item<double>() / calls,
          .grad_norm = grad_norm_.item<double>(),
          .lr = learning_rate(config_.optimizer, progress_.step, config_.train.steps),
          .expert_tokens = model_.spec().of_moe_layers(sums.read_expert_tokens()),
          .router_entropy = model_.spec().of_moe_layers(std::vector(
              pointer<double>(entropies), pointer<double>(entropies) + entropies.numel())),
          .rank_imbalance = imbalance,
          .dropped_share = sums.dropped.item<double>() / static_cast<double>(tokens.inputs) /
                           static_cast<double>(moe_layers * config_.moe.top_k),
          .tokens = tokens};
}

}  // namespace conclave
