#pragma once

// The arithmetic of who holds and does what. Nothing here communicates.

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace conclave {

// `hosts` is always a number for each rank's host.

struct GroupChoice {
  int size;
  std::string reason;  // empty if the user chose it, or if there is no choice
};

// Ranks in an expert group. A request of 0 picks the largest size that stays within each host and
// leaves no rank without an expert; or, if the model does not fit at that, the first at which it
// does.
GroupChoice choose_expert_group(int64_t requested, const std::vector<int>& hosts, int64_t experts,
                                const std::function<bool(int size)>& fits);

// Each rank's expert group. Groups are filled host by host, however the launcher numbered the
// ranks.
std::vector<int> form_groups(const std::vector<int>& hosts, int size);

// How one rank's tokens reach each rank of a group that spans hosts.
struct Relays {
  // The rank on that host who takes them first: the one at the sender's own place there.
  std::vector<int64_t> between_hosts;
  // That rank's place on the sender's host, or the number of places if it is on another.
  std::vector<int64_t> within_host;
};

Relays plan_relays(const std::vector<int>& hosts, int ep_rank);

struct MicroBatch {
  int64_t first;  // sequence, counted from the start of the batch
  int64_t size;   // zero in a round where this rank only serves its experts
};

// One rank's micro-batches, by round. The cuts do not depend on the rank count.
std::vector<MicroBatch> share_of_batch(int64_t batch_size, int64_t micro_batch_size, int rank,
                                       int ranks);

// Threads for rank `index` of a host, given the CPUs that each rank there may run on.
// A CPU counts for a rank in proportion to how few others share it.
int threads_for(const std::vector<std::vector<int>>& cpus_by_rank, int index);

}  // namespace conclave
