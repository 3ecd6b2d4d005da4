#pragma once

// Pure functions that assign ranks to groups, and work to ranks. Nothing here communicates. `hosts`
// always holds each rank's host index.

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace conclave {

// Refuses sizes that do not divide the job. Each may be 0, for auto.
void check_layout(int64_t expert_group, int64_t stages, int64_t ranks, int64_t context_group = 1);

struct GroupChoice {
  int size;
  std::string reason;  // empty if the user chose it, or if there is no choice
};

// Chooses the size of the expert-parallel group for `stages` stages. If `requested` is 0, it picks
// the largest size that stays within a host and gives every rank an expert. If the model does not
// fit in memory at that size, it picks the smallest larger size that fits, or else the largest
// possible.
GroupChoice choose_expert_group(int64_t requested, const std::vector<int>& hosts, int64_t experts,
                                int stages, const std::function<bool(int size)>& fits);

// Returns the index of each rank's expert-parallel group. Groups are filled host by host, however
// the launcher numbered the ranks.
std::vector<int> form_groups(const std::vector<int>& hosts, int size);

// The two-hop route, between hosts and then within one, for dispatch in an expert-parallel group
// that spans hosts. Both vectors are indexed by the destination rank.
struct Relays {
  // The first hop: the rank on the destination's host whose local index is the sender's, modulo the
  // number of the group's ranks there.
  std::vector<int64_t> between_hosts;
  // The second hop: the destination's local index on this rank's host, or the number of the group's
  // ranks on this host if the destination is elsewhere.
  std::vector<int64_t> within_host;
};

Relays plan_relays(const std::vector<int>& hosts, int ep_rank);

struct MicroBatch {
  int64_t first;  // the index of its first sequence within the batch
  int64_t size;   // in sequences; 0 in a round where this rank only runs its experts for others
};

// Returns one rank's micro-batch for each round. The micro-batch boundaries do not depend on the
// number of ranks.
std::vector<MicroBatch> share_of_batch(int64_t batch_size, int64_t micro_batch_size, int rank,
                                       int ranks);

// The thread count for local rank `index`, given the CPUs that each rank of its host may run on. A
// CPU that n ranks share counts as 1/n for each of them.
int threads_for(const std::vector<std::vector<int>>& cpus_by_rank, int index);

}  // namespace conclave
