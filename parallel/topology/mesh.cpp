#include "parallel/topology/mesh.h"

#include <set>

namespace conclave {

// A stage numbers its ranks host by host, so equal numbers have equal shares in all stages.
Mesh::Mesh(std::shared_ptr<Communicator> all, int expert_group_size, std::vector<int> hosts,
           int stages, int context_size)
    : world(std::move(all)), tied_replicas(world), pipeline(single_rank()) {
  hosts.resize(world->size());
  const int place = form_groups(hosts, 1)[world->rank()];
  stage_index = place / (world->size() / stages);
  const std::shared_ptr<Communicator> stage =
      stages > 1 || context_size > 1 ? world->split(stage_index, place) : world;
  if (stages > 1) pipeline = world->split(stage->rank(), stage_index);
  if (stages > 2) {  // a rank of a middle stage is left in a group of its own
    const bool is_at_end = stage_index == 0 || stage_index == stages - 1;
    tied_replicas = world->split(is_at_end ? 0 : 1 + world->rank(), 0);
  }
  data_parallel = stage;
  context_group = single_rank();
  if (context_size > 1) {
    context_group = stage->split(stage->rank() / context_size, 0);
    data_parallel = stage->split(context_group->rank(), 0);
  }
  dense_replicas = stage;
  const std::vector<int> groups = form_groups(hosts, expert_group_size);
  const int own_group = groups[world->rank()];
  expert_group = world->split(own_group, 0);
  expert_replicas = stage->split(expert_group->rank(), 0);
  for (int rank = 0; rank < world->size(); ++rank) {
    if (groups[rank] != own_group) continue;
    group_ranks.push_back(rank);
    group_hosts.push_back(hosts[rank]);
  }
  const size_t host_count = std::set(group_hosts.begin(), group_hosts.end()).size();
  if (host_count > 1 && host_count < group_hosts.size()) {
    local_group = expert_group->split(hosts[world->rank()], 0);
  }
}

}  // namespace conclave
