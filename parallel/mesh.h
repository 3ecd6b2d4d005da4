#pragma once

#include "parallel/communicator.h"
#include "parallel/layout.h"

namespace conclave {

// The ranks as a grid. Consecutive ranks form an expert group, which holds every expert once; the
// ranks at one place in each group hold the same experts.
struct Mesh {
  // Collective.
  Mesh(std::shared_ptr<Communicator> all, int expert_group_size, int64_t experts)
      : world(std::move(all)),
        expert_group(world->split(world->rank() / expert_group_size)),
        replicas(world->split(world->rank() % expert_group_size)),
        placement(experts, expert_group_size) {}

  [[nodiscard]] std::vector<int64_t> local_experts() const {
    return placement.experts_of(expert_group->rank());
  }

  std::shared_ptr<Communicator> world;
  std::shared_ptr<Communicator> expert_group;
  std::shared_ptr<Communicator> replicas;
  Placement placement;
};

}  // namespace conclave
