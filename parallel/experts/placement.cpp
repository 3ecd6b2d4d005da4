#include "parallel/experts/placement.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace conclave {
namespace {

// Moving experts costs as much traffic as a few steps. So it is done only if some layer's imbalance
// exceeds `tolerated_imbalance` and would fall by more than a factor of `least_gain`.
constexpr double tolerated_imbalance = 1.1;
constexpr double least_gain = 1.03;

struct Bin {
  int64_t load = 0;
  std::vector<int64_t> experts;
};

std::vector<int64_t> indices_by(std::span<const int64_t> values, auto order) {
  std::vector<int64_t> indices(values.size());
  std::iota(indices.begin(), indices.end(), 0);
  std::ranges::stable_sort(indices, order, [&](int64_t i) { return values[i]; });
  return indices;
}

// Swaps an expert of the most loaded bin with one of another bin, choosing the swap that minimises
// the larger of the two loads. Returns false if no swap helps.
bool relieve_fullest(std::vector<Bin>& bins, std::span<const int64_t> loads) {
  Bin& fullest = *std::ranges::max_element(bins, {}, &Bin::load);
  int64_t best = fullest.load;
  std::function<void()> swap;
  for (Bin& other : bins) {
    for (int64_t& given : fullest.experts) {
      for (int64_t& taken : other.experts) {
        const int64_t shift = loads[given] - loads[taken];
        const int64_t higher = std::max(fullest.load - shift, other.load + shift);
        if (higher >= best) continue;
        best = higher;
        swap = [&, shift] {
          std::swap(given, taken);
          fullest.load -= shift;
          other.load += shift;
        };
      }
    }
  }
  if (swap) swap();
  return static_cast<bool>(swap);
}

// Packs the experts into one bin per rank: heaviest first, each into the lightest bin. Swaps then
// improve the result.
std::vector<Bin> pack(std::span<const int64_t> loads, int ep_size) {
  std::vector<Bin> bins(ep_size);
  for (const int64_t expert : indices_by(loads, std::greater())) {
    Bin& bin = *std::ranges::min_element(
        bins, {}, [](const Bin& each) { return std::pair(each.load, each.experts.size()); });
    bin.load += loads[expert];
    bin.experts.push_back(expert);
  }
  for (int swaps = 0; swaps < 2 * ep_size && relieve_fullest(bins, loads);) ++swaps;
  return bins;
}

}  // namespace

Placement::Placement(int64_t experts, int ep_size) : ep_size_(ep_size) {
  for (int64_t expert = 0; expert < experts; ++expert) {
    owners_.push_back(expert * ep_size / experts);
  }
}

std::vector<int64_t> Placement::experts_of(int64_t ep_rank) const {
  std::vector<int64_t> experts;
  for (int64_t expert = 0; expert < std::ssize(owners_); ++expert) {
    if (owners_[expert] == ep_rank) experts.push_back(expert);
  }
  return experts;
}

std::vector<int64_t> Placement::local_numbers() const {
  std::vector<int64_t> held(ep_size_);
  std::vector<int64_t> numbers;
  numbers.reserve(owners_.size());
  for (const int64_t owner : owners_) numbers.push_back(held[owner]++);
  return numbers;
}

double Placement::imbalance(std::span<const int64_t> loads) const {
  std::vector<int64_t> sums(ep_size_);
  for (size_t expert = 0; expert < owners_.size(); ++expert) sums[owners_[expert]] += loads[expert];
  return static_cast<double>(std::ranges::max(sums) * ep_size_) /
         static_cast<double>(std::reduce(sums.begin(), sums.end()));
}

std::vector<Placement> rebalance_experts(const std::vector<Placement>& present,
                                         const std::vector<std::vector<int64_t>>& loads) {
  const int ep_size = present[0].ep_size();
  std::vector<Placement> proposed;
  std::vector<int64_t> held(ep_size);
  bool is_worthwhile = false;
  for (size_t layer = 0; layer < present.size(); ++layer) {
    // To even out memory, the bin with the most experts goes to the rank that has the fewest.
    std::vector<Bin> bins = pack(loads[layer], ep_size);
    std::ranges::stable_sort(bins, std::greater(), [](const Bin& b) { return b.experts.size(); });
    const std::vector<int64_t> takers = indices_by(held, std::less());
    std::vector<int64_t> owners(loads[layer].size());
    for (int i = 0; i < ep_size; ++i) {
      for (const int64_t expert : bins[i].experts) owners[expert] = takers[i];
      held[takers[i]] += std::ssize(bins[i].experts);
    }
    const double before = present[layer].imbalance(loads[layer]);
    const double after = proposed.emplace_back(std::move(owners), ep_size).imbalance(loads[layer]);
    is_worthwhile |= before > std::max(tolerated_imbalance, after * least_gain);
  }
  return is_worthwhile ? proposed : present;
}

}  // namespace conclave
