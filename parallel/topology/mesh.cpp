#include "parallel/topology/mesh.h"

#include <set>

namespace conclave {
namespace {

// A pipeline has the rank with this index in each stage, and numbers them in the world's order.
std::vector<int> number_pipeline(const std::vector<int>& stage_of, int stages, int index) {
  std::vector<int> numbers(stages);
  std::vector<int> ranks_seen(stages);
  int next = 0;
  for (const int stage : stage_of) {
    if (ranks_seen[stage] == index) numbers[stage] = next++;
    ++ranks_seen[stage];
  }
  return numbers;
}

}  // namespace

Mesh::Mesh(std::shared_ptr<Communicator> all, int expert_group_size, std::vector<int> hosts,
           int stages, int context_size)
    : world(std::move(all)), tied_replicas(world), pipeline(single_rank()), pipeline_ranks(stages) {
  hosts.resize(world->size());
  std::shared_ptr<Communicator> stage = world;
  if (stages > 1) {
    const std::vector<int> stage_of = form_groups(hosts, world->size() / stages);
    stage_index = stage_of[world->rank()];
    stage = world->split(stage_index);
    pipeline = world->split(stage->rank());
    pipeline_ranks = number_pipeline(stage_of, stages, stage->rank());
  }
  if (stages > 2) {  // a rank of a middle stage is left in a group of its own
    const bool is_at_end = stage_index == 0 || stage_index == stages - 1;
    tied_replicas = world->split(is_at_end ? 0 : 1 + world->rank());
  }
  data_parallel = stage;
  context_group = single_rank();
  if (context_size > 1) {
    context_group = world->split(form_groups(hosts, context_size)[world->rank()]);
    data_parallel = stage->split(context_group->rank());
  }
  dense_replicas = stage;
  const std::vector<int> groups = form_groups(hosts, expert_group_size);
  const int own_group = groups[world->rank()];
  expert_group = world->split(own_group);
  expert_replicas = stage->split(expert_group->rank());
  for (int rank = 0; rank < world->size(); ++rank) {
    if (groups[rank] != own_group) continue;
    group_ranks.push_back(rank);
    group_hosts.push_back(hosts[rank]);
  }
  const size_t host_count = std::set(group_hosts.begin(), group_hosts.end()).size();
  if (host_count > 1 && host_count < group_hosts.size()) {
    local_group = expert_group->split(hosts[world->rank()]);
  }
}

}  // namespace conclave
