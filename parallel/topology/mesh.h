#pragma once

#include "parallel/comm/communicator.h"
#include "parallel/experts/placement.h"
#include "parallel/topology/layout.h"

namespace conclave {

// The ranks as a 2-D mesh. Taken host by host, consecutive ranks form an expert-parallel group,
// which holds every expert once. Ranks with the same index in their groups hold the same experts,
// and form a `replicas` group.
struct Mesh {
  // Collective. `hosts` holds each rank's host index. If it is empty, all ranks share one host.
  Mesh(std::shared_ptr<Communicator> all, int expert_group_size, std::vector<int> hosts = {});

  std::shared_ptr<Communicator> world;
  std::shared_ptr<Communicator> expert_group;
  std::shared_ptr<Communicator> replicas;
  std::vector<int> group_hosts;  // the host index of each rank of `expert_group`
  // The ranks of `expert_group` on this host, for two-hop dispatch. It is null unless the group
  // spans hosts and has several ranks on at least one of them.
  std::shared_ptr<Communicator> local_group;
};

}  // namespace conclave
