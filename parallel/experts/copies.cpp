#include "parallel/experts/copies.h"

#include <cmath>
#include <numeric>
#include <optional>

#include "core/kernels/warp/copies.h"
#include "core/kernels/warp/lanes.h"

namespace conclave {
namespace {

// These three are shares of a rank's mean load.
constexpr double least_relief = 0.02;
constexpr double tolerated_excess = 0.01;  // past which the present copies are replaced
constexpr double other_host = 0.25;        // by which a rank there must be lighter to be preferred
// The next step's load will differ, and a rank can shed only that of experts which have copies. So
// the rest of its load counts for this much more.
constexpr double risk_of_fixed_load = 0.2;

// Adds copies one by one, each from the rank that is most at risk to the one that is least.
class Lender {
 public:
  Lender(const Placement& placement, std::span<const int64_t> loads, const CopyRules& rules,
         double mean)
      : placement_(placement),
        loads_(loads),
        rules_(rules),
        mean_(mean),
        used_(placement.ep_size()) {}

  // Returns false if no rank has room for one.
  bool add_to(Copies& copies) {
    const Holdings holdings(placement_, copies);
    const Holdings::Division division = holdings.divide(loads_);
    std::vector<double> risks(division.by_rank.begin(), division.by_rank.end());
    // Copies that are only a reserve do not leave their host.
    const bool is_even = static_cast<double>(division.busiest()) <= (1 + tolerated_excess) * mean_;
    const double distance = is_even ? INFINITY : other_host * mean_;
    std::vector<int32_t> expert_of;
    for (int32_t e = 0; e < holdings.experts(); ++e) {
      expert_of.resize(holdings.firsts[e + 1], e);
      if (holdings.firsts[e + 1] == holdings.firsts[e] + 1)
        risks[placement_.owners()[e]] += risk_of_fixed_load * static_cast<double>(loads_[e]);
    }
    std::vector<int32_t> order(expert_of.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](int32_t holding) {
      return std::pair(risks[holdings.ranks[holding]], division.shares[holding]);
    });
    for (const int32_t holding : order) {
      if (division.shares[holding] == 0) continue;
      const int64_t expert = expert_of[holding];
      if (const std::optional<int> rank = taker(holdings, expert, risks, distance)) {
        copies.push_back({*rank, used_[*rank]++, expert});
        return true;
      }
    }
    return false;
  }

 private:
  [[nodiscard]] std::optional<int> taker(const Holdings& holdings, int64_t expert,
                                         std::vector<double> risks, double distance) const {
    const std::vector<int>& hosts = rules_.hosts;
    for (int rank = 0; rank < std::ssize(risks); ++rank) {
      if (used_[rank] == rules_.slots) risks[rank] = INFINITY;
      if (!hosts.empty() && hosts[rank] != hosts[placement_.owners()[expert]])
        risks[rank] += distance;
    }
    for (int32_t h = holdings.firsts[expert]; h < holdings.firsts[expert + 1]; ++h)
      risks[holdings.ranks[h]] = INFINITY;
    const auto lightest = std::ranges::min_element(risks);
    if (std::isinf(*lightest)) return {};
    return static_cast<int>(lightest - risks.begin());
  }

  const Placement& placement_;
  std::span<const int64_t> loads_;
  const CopyRules& rules_;
  double mean_;
  std::vector<int64_t> used_;  // slots, by rank
};

// The busiest rank's load, with what the copies cost the rank that has most to do with them.
double load_with(const Copies& copies, const Placement& placement, std::span<const int64_t> loads,
                 double cost) {
  std::vector<double> costs(placement.ep_size());
  for (const Copy& copy : copies) {
    costs[copy.rank] += cost / 2;
    costs[placement.owners()[copy.expert]] += cost / 2;
  }
  return static_cast<double>(Holdings(placement, copies).divide(loads).busiest()) +
         std::ranges::max(costs);
}

void keep_slots(const Copies& present, Copies& copies) {
  for (const Copy& old : present) {
    const auto find = [&](int64_t Copy::* field) {
      return std::ranges::find_if(copies, [&](const Copy& one) {
        return one.rank == old.rank && one.*field == old.*field;
      });
    };
    const auto staying = find(&Copy::expert);
    if (staying == copies.end()) continue;
    if (const auto in_its_slot = find(&Copy::slot); in_its_slot != copies.end())
      in_its_slot->slot = staying->slot;
    staying->slot = old.slot;
  }
}

}  // namespace

Holdings::Holdings(const Placement& placement, const Copies& copies)
    : ep_size(placement.ep_size()), firsts{0} {
  const std::vector<int64_t>& owners = placement.owners();
  const std::vector<int64_t> local = placement.local_numbers();
  std::vector<int64_t> owned(ep_size);
  for (const int64_t owner : owners) ++owned[owner];
  Copies sorted = copies;
  std::ranges::sort(sorted, {}, [](const Copy& copy) { return std::pair(copy.expert, copy.rank); });
  auto next = sorted.begin();
  for (int64_t expert = 0; expert < std::ssize(owners); ++expert) {
    const auto add = [&](int64_t rank, int64_t number) {
      ranks.push_back(static_cast<int32_t>(rank));
      numbers.push_back(static_cast<int32_t>(number));
      is_copy.push_back(rank != owners[expert]);
    };
    add(owners[expert], local[expert]);
    for (; next != sorted.end() && next->expert == expert; ++next)
      add(next->rank, owned[next->rank] + next->slot);
    firsts.push_back(static_cast<int32_t>(ranks.size()));
  }
}

Holdings::Division Holdings::divide(std::span<const int64_t> loads) const {
  Division division{std::vector<int64_t>(ranks.size()), std::vector<int64_t>(ep_size)};
  std::vector<int64_t>& shares = division.shares;
  warp::DivideLoads{experts(),    ep_size,      firsts.data(),
                    ranks.data(), loads.data(), division.by_rank.data(),
                    shares.data()}(0, warp::SingleLane{});
  std::adjacent_difference(shares.begin(), shares.end(), shares.begin());
  return division;
}

std::vector<int32_t> Holdings::chosen_by(int rank, std::span<const int64_t> loads) const {
  const std::vector<int64_t> shares = divide(loads).shares;
  std::vector<int32_t> chosen(firsts.begin(), firsts.end() - 1);
  for (int64_t expert = 0; expert < experts(); ++expert) {
    // The middle of this rank's part of the expert's load. Ranks take turns at being first.
    int64_t place = (2 * ((rank + expert) % ep_size) + 1) * loads[expert] / (2 * int64_t{ep_size});
    for (int32_t& holding = chosen[expert]; loads[expert] > 0 && place >= shares[holding];)
      place -= shares[holding++];
  }
  return chosen;
}

Copies choose_copies(const Placement& placement, std::span<const int64_t> loads,
                     const Copies& present, const CopyRules& rules) {
  const double mean =
      static_cast<double>(std::reduce(loads.begin(), loads.end())) / placement.ep_size();
  const auto load = [&](const Copies& copies, double cost) {
    return load_with(copies, placement, loads, cost);
  };
  const double to_beat = load({}, 0) - least_relief * mean;
  if (rules.slots == 0 || to_beat <= mean + rules.cost / 2) return {};
  if (load(present, 0) <= (1 + tolerated_excess) * mean && load(present, rules.cost) < to_beat)
    return present;
  // More copies than these loads need are a reserve for the next, as long as they cost little.
  Lender lender(placement, loads, rules, mean);
  Copies best;
  double least = INFINITY;
  for (Copies copies; lender.add_to(copies);) {
    const double found = load(copies, rules.cost);
    least = std::min(least, found);
    if (found < to_beat && found <= least + least_relief * mean) best = copies;
  }
  keep_slots(present, best);
  std::ranges::sort(best);
  return best;
}

}  // namespace conclave
