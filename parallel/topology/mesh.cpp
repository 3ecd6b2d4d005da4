#include "parallel/topology/mesh.h"

#include <set>

namespace conclave {

Mesh::Mesh(std::shared_ptr<Communicator> all, int expert_group_size, std::vector<int> hosts,
           int stages)
    : world(std::move(all)),
      stage(world),
      pipeline(single_rank()),
      pipeline_ranks(stages),
      end_stages(world) {
  hosts.resize(world->size());
  if (stages > 1) {
    const std::vector<int> stage_of = form_groups(hosts, world->size() / stages);
    stage_index = stage_of[world->rank()];
    stage = world->split(stage_index);
    pipeline = world->split(stage->rank());
    std::vector<int> seen(stages);
    for (int place = 0; const int other : stage_of) {
      if (seen[other]++ == stage->rank()) pipeline_ranks[other] = place++;
    }
    if (stages > 2)
      end_stages =
          world->split(stage_index == 0 || stage_index == stages - 1 ? 0 : 1 + world->rank());
  }
  const std::vector<int> groups = form_groups(hosts, expert_group_size);
  const int own_group = groups[world->rank()];
  expert_group = world->split(own_group);
  replicas = stage->split(expert_group->rank());
  for (int rank = 0; rank < world->size(); ++rank) {
    if (groups[rank] == own_group) group_hosts.push_back(hosts[rank]);
  }
  const size_t host_count = std::set(group_hosts.begin(), group_hosts.end()).size();
  if (host_count > 1 && host_count < group_hosts.size()) {
    local_group = expert_group->split(hosts[world->rank()]);
  }
}

}  // namespace conclave
