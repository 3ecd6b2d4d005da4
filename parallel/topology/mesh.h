#pragma once

#include "parallel/comm/communicator.h"
#include "parallel/experts/placement.h"
#include "parallel/topology/layout.h"

namespace conclave {

// The ranks as a grid. Taken host by host, consecutive ranks form an expert group, which holds
// every expert once. The ranks at one place in each group hold the same experts.
struct Mesh {
  // Collective. `hosts` numbers each rank's host; without it they all share one.
  Mesh(std::shared_ptr<Communicator> all, int expert_group_size, std::vector<int> hosts = {});

  std::shared_ptr<Communicator> world;
  std::shared_ptr<Communicator> expert_group;
  std::shared_ptr<Communicator> replicas;
  std::vector<int> group_hosts;  // of the expert group
  // The group's ranks on this host. Null unless tokens are relayed, which they are if the group
  // spans hosts and has several ranks on some.
  std::shared_ptr<Communicator> neighbours;
};

}  // namespace conclave
