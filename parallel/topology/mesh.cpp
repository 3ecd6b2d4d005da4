#include "parallel/topology/mesh.h"

#include <set>

namespace conclave {

Mesh::Mesh(std::shared_ptr<Communicator> all, int expert_group_size, std::vector<int> hosts)
    : world(std::move(all)) {
  hosts.resize(world->size());
  const std::vector<int> groups = form_groups(hosts, expert_group_size);
  const int own_group = groups[world->rank()];
  expert_group = world->split(own_group);
  replicas = world->split(expert_group->rank());
  for (int rank = 0; rank < world->size(); ++rank) {
    if (groups[rank] == own_group) group_hosts.push_back(hosts[rank]);
  }
  const size_t host_count = std::set(group_hosts.begin(), group_hosts.end()).size();
  if (host_count > 1 && host_count < group_hosts.size()) {
    local_group = expert_group->split(hosts[world->rank()]);
  }
}

}  // namespace conclave
