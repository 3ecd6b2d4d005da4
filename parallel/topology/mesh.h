#pragma once

#include "parallel/comm/communicator.h"
#include "parallel/experts/placement.h"
#include "parallel/topology/layout.h"

namespace conclave {

// The ranks as a 3-D mesh. Taken host by host, consecutive ranks form a pipeline stage, which holds
// some of the layers. Within it, consecutive ranks form an expert-parallel group, which holds each
// of their experts once. A stage's ranks with the same index in their groups hold the same experts,
// and form a `replicas` group.
struct Mesh {
  // Collective. `hosts` holds each rank's host index. If it is empty, all ranks share one host.
  Mesh(std::shared_ptr<Communicator> all, int expert_group_size, std::vector<int> hosts = {},
       int stages = 1);

  std::shared_ptr<Communicator> world;
  std::shared_ptr<Communicator> stage;
  std::shared_ptr<Communicator> expert_group;
  std::shared_ptr<Communicator> replicas;
  std::vector<int> group_hosts;  // the host index of each rank of `expert_group`
  // The ranks of `expert_group` on this host, for two-hop dispatch. It is null unless the group
  // spans hosts and has several ranks on at least one of them.
  std::shared_ptr<Communicator> local_group;

  int stage_index = 0;
  std::shared_ptr<Communicator> pipeline;  // the ranks that work on this rank's micro-batches
  std::vector<int> pipeline_ranks;         // by stage: the rank within `pipeline`
  // The ranks of the first and the last stage, which both hold tied embeddings.
  std::shared_ptr<Communicator> end_stages;
};

}  // namespace conclave
