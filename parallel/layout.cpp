#include "parallel/layout.h"

#include <algorithm>
#include <map>

#include "core/util/error.h"

namespace conclave {

int choose_expert_group_size(int64_t requested, int ranks, int ranks_per_host, int64_t experts) {
  if (requested > 0) {
    if (ranks % requested != 0) {
      reject("parallel.expert is ", requested, ", which does not divide the job's ",
             plural(ranks, "rank"));
    }
    return static_cast<int>(requested);
  }
  auto size = static_cast<int>(std::min<int64_t>(ranks_per_host, experts));
  while (ranks % size != 0 || ranks_per_host % size != 0) --size;
  return size;
}

Placement::Placement(int64_t experts, int members) {
  for (int64_t expert = 0; expert < experts; ++expert) {
    owners_.push_back(static_cast<int32_t>(expert * members / experts));
  }
}

std::vector<int64_t> Placement::experts_of(int member) const {
  std::vector<int64_t> experts;
  for (int64_t expert = 0; expert < std::ssize(owners_); ++expert) {
    if (owners_[expert] == member) experts.push_back(expert);
  }
  return experts;
}

std::vector<int32_t> Placement::local_numbers() const {
  std::map<int32_t, int32_t> held;
  std::vector<int32_t> numbers;
  numbers.reserve(owners_.size());
  for (const int32_t owner : owners_) numbers.push_back(held[owner]++);
  return numbers;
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
  double share = 1e-6;  // so that three thirds are one
  for (const int cpu : cpus_by_rank[index]) share += 1.0 / users[cpu];
  return std::max(1, static_cast<int>(share));
}

}  // namespace conclave
