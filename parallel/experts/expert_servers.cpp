#include "parallel/experts/expert_servers.h"

#include <numeric>
#include <set>

#include "core/kernels/support/trace.h"
#include "parallel/comm/messages.h"

namespace conclave {

ExpertServers::ExpertServers(const ModelSpec& spec, const ModelPart& part,
                             const Parameters& parameters, const Runtime& runtime, CopyRules rules,
                             int64_t blocks)
    : parameters_(parameters),
      runtime_(runtime),
      rules_(std::move(rules)),
      blocks_(blocks),
      dispatchers_(spec.blocks.size()) {
  const int ep_size = runtime.mesh.expert_group->size();
  const int64_t experts = spec.moe(spec.moe_layers[0]).num_experts;
  placements_.assign(spec.blocks.size(), Placement(experts, ep_size));
  Catalogue catalogue = spec.parameters_of(part);
  std::erase_if(catalogue,
                [](const ParameterInfo& info) { return info.kind != ParameterKind::expert; });
  for (const ParameterInfo& info : catalogue)
    layers_[info.unit - layer_unit(0)].names.push_back(info.name);
  for (auto& [number, layer] : layers_) {
    layer.last_load.resize(rules_.slots > 0 ? experts : 0);
    layer.load =
        std::make_shared<LayerLoad>(LayerLoad{std::vector<int64_t>(ep_size), layer.last_load});
    place(number, placements_[number]);
  }
  if (rules_.slots == 0) return;
  slots_ = std::make_unique<Parameters>(
      std::move(catalogue),
      Storage{.device = parameters.device(),
              .compute_type = parameters.compute_type(),
              .experts = std::vector<std::vector<int64_t>>(spec.blocks.size()),
              .trainable = true,
              .has_exact_gradients = runtime.reproducible});
}

void ExpertServers::place(int64_t number, const Placement& placement) {
  placements_[number] = placement;
  const auto found = layers_.find(number);
  if (found == layers_.end()) return;
  Layer& layer = found->second;
  layer.to_owners = make_dispatcher(runtime_, placement, {.blocks = blocks_, .load = layer.load});
  dispatchers_[number] = layer.to_owners;
  layer.copies.clear();
  if (slots_) use_copies(number, choose_copies(placement, layer.last_load, {}, rules_));
}

void ExpertServers::use_copies(int64_t number, Copies copies) {
  Layer& layer = layers_.at(number);
  if (copies == layer.copies && blocks_ == 0) return;
  layer.copies = std::move(copies);
  if (layer.copies.empty()) return;
  layer.to_all = make_dispatcher(runtime_, placements_[number],
                                 {blocks_, layer.copies, layer.last_load, layer.load});
  if (slots_->at(layer.names[0]).value.size(0) > 0) return;
  std::vector<int64_t> all_slots(rules_.slots);
  std::iota(all_slots.begin(), all_slots.end(), 0);
  slots_->replace_experts(number, all_slots, [](const Bucket& /*old*/, const Bucket& /*fresh*/) {});
}

void ExpertServers::begin_step() {
  for (auto& [number, layer] : layers_) {
    std::ranges::fill(layer.load->by_rank, 0);
    std::ranges::fill(layer.load->by_expert, 0);
  }
}

void ExpertServers::end_step() {
  imbalance_ = 1;
  for (auto& [number, layer] : layers_) {
    const std::vector<int64_t>& rows = layer.load->by_rank;
    const int64_t total = std::max<int64_t>(1, std::reduce(rows.begin(), rows.end()));
    imbalance_ =
        std::max(imbalance_, static_cast<double>(std::ranges::max(rows) * std::ssize(rows)) /
                                 static_cast<double>(total));
    if (!slots_) continue;
    layer.last_load = layer.load->by_expert;
    use_copies(number, choose_copies(placements_[number], layer.last_load, layer.copies, rules_));
  }
}

void ExpertServers::lend(int64_t number) {
  Layer& layer = layers_.at(number);
  if (layer.copies.empty()) return;
  const TraceRange range(Phase::gradient_sync);
  Communicator& group = *runtime_.mesh.expert_group;
  const std::vector<int64_t> local = placements_[number].local_numbers();
  Messages messages(group);
  for (const Copy& copy : layer.copies) {
    const bool is_new = !std::ranges::binary_search(layer.filled, copy);
    const int64_t owner = placements_[number].owners()[copy.expert];
    for (const std::string& name : layer.names) {
      const Weight& slots = slots_->at(name);
      if (!is_new && !slots.is_trained()) continue;
      if (owner == group.rank())
        messages.send(copy.rank, parameters_.at(name).value[local[copy.expert]]);
      if (copy.rank == group.rank()) messages.receive(owner, slots.value[copy.slot]);
    }
  }
  layer.filled = layer.copies;
  layer.transfer = messages.start();
  dispatchers_[number] = layer.to_all;
}

void ExpertServers::finish_lending(int64_t number) {
  const TraceRange range(Phase::gradient_sync);
  if (const Pending transfer = std::move(layers_.at(number).transfer)) transfer->wait();
}

void ExpertServers::return_gradients(int64_t number) {
  Layer& layer = layers_.at(number);
  if (layer.copies.empty()) return;
  const TraceRange range(Phase::gradient_sync);
  Communicator& group = *runtime_.mesh.expert_group;
  const std::vector<int64_t> local = placements_[number].local_numbers();
  Messages messages(group);
  for (const Copy& copy : layer.copies) {
    const int64_t owner = placements_[number].owners()[copy.expert];
    for (const std::string& name : layer.names) {
      const Weight& slots = slots_->at(name);
      if (!slots.is_trained()) continue;
      if (copy.rank == group.rank()) messages.send(owner, slots.grad[copy.slot]);
      if (owner != group.rank()) continue;
      const Tensor own = parameters_.at(name).grad[local[copy.expert]];
      messages.receive(copy.rank,
                       layer.returned.emplace_back(own, own.new_empty(own.sizes())).second);
    }
  }
  layer.transfer = messages.start();
}

void ExpertServers::finish_returning(int64_t number) {
  Layer& layer = layers_.at(number);
  if (layer.copies.empty()) return;
  const TraceRange range(Phase::gradient_sync);
  std::exchange(layer.transfer, {})->wait();
  for (const auto& [own, terms] : std::exchange(layer.returned, {})) {
    own.add_(terms);
    if (is_exact(own)) own.masked_fill_(own.abs().ge(exact_limit), NAN);  // as the kernels do
  }
  for (const Bucket& bucket :
       std::ranges::equal_range(slots_->buckets(), layer_unit(number), {}, &Bucket::unit)) {
    if (bucket.grad.defined()) bucket.grad.zero_();
  }
  dispatchers_[number] = layer.to_owners;
}

std::map<int64_t, Copies> ExpertServers::copies() const {
  std::map<int64_t, Copies> all;
  for (const auto& [number, layer] : layers_) all[number] = layer.copies;
  return all;
}

// Copies that were made for another layout may not suit this one, and are then left out.
void ExpertServers::restore(const std::map<int64_t, Copies>& copies) {
  for (auto [number, own] : copies) {
    if (!slots_ || !layers_.contains(number)) continue;
    const std::vector<int64_t>& owners = placements_[number].owners();
    std::set<std::pair<int64_t, int64_t>> slots;
    std::set<std::pair<int64_t, int64_t>> held;
    std::erase_if(own, [&](const Copy& copy) {
      return copy.slot >= rules_.slots || copy.expert >= std::ssize(owners) ||
             owners[copy.expert] == copy.rank || !slots.emplace(copy.rank, copy.slot).second ||
             !held.emplace(copy.rank, copy.expert).second;
    });
    std::ranges::sort(own);
    use_copies(number, own);
  }
}

}  // namespace conclave
