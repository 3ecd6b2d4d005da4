#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace conclave {

// Which rank of an expert-parallel group holds each expert of one layer.
class Placement {
 public:
  // Gives each rank a block of consecutive experts. The blocks' sizes differ by at most one.
  Placement(int64_t experts, int ep_size);
  Placement(std::vector<int64_t> owners, int ep_size)
      : owners_(std::move(owners)), ep_size_(ep_size) {}

  bool operator==(const Placement&) const = default;

  [[nodiscard]] int ep_size() const { return ep_size_; }
  [[nodiscard]] const std::vector<int64_t>& owners() const { return owners_; }
  [[nodiscard]] std::vector<int64_t> experts_of(int64_t ep_rank) const;

  // Each expert's index among its owner's experts.
  [[nodiscard]] std::vector<int64_t> local_numbers() const;

  // The busiest rank's load divided by the mean load of a rank. `loads` has one entry per expert.
  [[nodiscard]] double imbalance(std::span<const int64_t> loads) const;

 private:
  std::vector<int64_t> owners_;
  int ep_size_;
};

// Returns a placement per layer that balances loads[layer][expert] over the ranks, or `present` if
// the gain is too small. Every rank keeps an expert in each layer. Summed over all layers, the
// expert counts of any two ranks differ by less than the number of experts in one layer.
std::vector<Placement> rebalance_experts(const std::vector<Placement>& present,
                                         const std::vector<std::vector<int64_t>>& loads);

}  // namespace conclave
