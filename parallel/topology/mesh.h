#pragma once

#include "parallel/comm/communicator.h"
#include "parallel/experts/placement.h"
#include "parallel/topology/layout.h"

namespace conclave {

// The ranks as a mesh. Taken host by host, consecutive ranks form a pipeline stage, which holds
// some of the layers. Within it, consecutive ranks form an expert-parallel group, which holds each
// of their experts once. Apart from that, consecutive ranks of a stage form a context group, which
// shares each micro-batch. Groups are named for their roles, even where two have the same ranks.
struct Mesh {
  // Collective. `hosts` holds each rank's host index. If it is empty, all ranks share one host.
  Mesh(std::shared_ptr<Communicator> all, int expert_group_size, std::vector<int> hosts = {},
       int stages = 1, int context_size = 1);

  std::shared_ptr<Communicator> world;
  std::shared_ptr<Communicator> data_parallel;  // those of this stage that have other micro-batches
  std::shared_ptr<Communicator> context_group;  // those that have the same ones

  // The ranks that hold the same weights as this one, and sum their gradients.
  std::shared_ptr<Communicator> dense_replicas;   // this stage's
  std::shared_ptr<Communicator> expert_replicas;  // those of them with this index in `expert_group`
  std::shared_ptr<Communicator> tied_replicas;    // the first and last stage's, for tied embeddings

  std::shared_ptr<Communicator> expert_group;
  std::vector<int> group_ranks;  // of each rank of `expert_group`: its rank in the world
  std::vector<int> group_hosts;  // and its host's index
  // The ranks of `expert_group` on this host, for two-hop dispatch. It is null unless the group
  // spans hosts and has several ranks on at least one of them.
  std::shared_ptr<Communicator> local_group;

  int stage_index = 0;
  // The ranks that work on this rank's micro-batches, numbered by stage.
  std::shared_ptr<Communicator> pipeline;
};

}  // namespace conclave
