#include "parallel/topology/layout.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "core/util/error.h"

namespace conclave {

void check_layout(int64_t expert_group, int64_t stages, int64_t ranks, int64_t context_group) {
  const std::pair experts{"parallel.expert", expert_group};
  const std::pair context{"parallel.context", context_group};
  for (const auto& [key, size] : {experts, context, {"parallel.pipeline", stages}}) {
    if (size > 0 && ranks % size != 0)
      reject(key, " is ", size, ", which does not divide the job's ", plural(ranks, "rank"));
  }
  for (const auto& [key, size] : {experts, context}) {
    if (size == 0 || stages == 0 || ranks / stages % size == 0) continue;
    reject(key, " is ", size, ", which does not divide the ", plural(ranks / stages, "rank"),
           " of a stage, with parallel.pipeline at ", stages);
  }
}

GroupChoice choose_expert_group(int64_t requested, const std::vector<int>& hosts, int64_t experts,
                                int stages, const std::function<bool(int size)>& fits) {
  check_layout(requested, stages, std::ssize(hosts));
  const int ranks = static_cast<int>(hosts.size()) / stages;
  if (requested > 0 || ranks == 1) return {std::max(1, static_cast<int>(requested)), ""};

  std::map<int, int> ranks_by_host;
  for (const int host : hosts) ++ranks_by_host[host];
  int within_hosts = ranks;
  for (const auto& [host, count] : ranks_by_host) within_hosts = std::gcd(within_hosts, count);
  auto local = static_cast<int>(std::min<int64_t>(within_hosts, experts));
  while (within_hosts % local != 0) --local;
  if (fits(local)) {
    return {local, concat("the largest group that stays within a host",
                          local < within_hosts ? " and gives each rank an expert" : "")};
  }
  int largest = local;
  for (int size = local + 1; size <= std::min<int64_t>(ranks, experts); ++size) {
    if (ranks % size != 0) continue;
    if (fits(size)) return {size, "the smallest group in whose memory the experts fit"};
    largest = size;
  }
  return {largest, "the largest possible group, and memory may still be short"};
}

std::vector<int> form_groups(const std::vector<int>& hosts, int size) {
  std::vector<int> by_host(hosts.size());
  std::iota(by_host.begin(), by_host.end(), 0);
  std::ranges::stable_sort(by_host, {}, [&](int rank) { return hosts[rank]; });
  std::vector<int> groups(hosts.size());
  for (int place = 0; place < std::ssize(hosts); ++place) groups[by_host[place]] = place / size;
  return groups;
}

Relays plan_relays(const std::vector<int>& hosts, int ep_rank) {
  std::map<int, std::vector<int>> ranks_by_host;
  for (int other = 0; other < std::ssize(hosts); ++other) {
    ranks_by_host[hosts[other]].push_back(other);
  }
  const std::vector<int>& here = ranks_by_host[hosts[ep_rank]];
  const auto place = [&](int other) { return std::ranges::find(here, other) - here.begin(); };
  Relays relays;
  for (int other = 0; other < std::ssize(hosts); ++other) {
    const std::vector<int>& there = ranks_by_host[hosts[other]];
    relays.between_hosts.push_back(there[place(ep_rank) % std::ssize(there)]);
    relays.within_host.push_back(place(other));
  }
  return relays;
}

std::vector<MicroBatch> share_of_batch(int64_t batch_size, int64_t micro_batch_size, int rank,
                                       int ranks) {
  std::vector<MicroBatch> rounds;
  for (int64_t start = 0; start < batch_size; start += micro_batch_size * ranks) {
    const int64_t first = std::min(batch_size, start + rank * micro_batch_size);
    rounds.push_back({first, std::min(micro_batch_size, batch_size - first)});
  }
  return rounds;
}

int threads_for(const std::vector<std::vector<int>>& cpus_by_rank, int index) {
  std::map<int, int> users;
  for (const std::vector<int>& cpus : cpus_by_rank) {
    for (const int cpu : cpus) ++users[cpu];
  }
  double share = 1e-6;  // so that rounding errors do not truncate 3 · (1/3) to 0
  for (const int cpu : cpus_by_rank[index]) share += 1.0 / users[cpu];
  return std::max(1, static_cast<int>(share));
}

}  // namespace conclave
