#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace conclave {

// Which rank of an expert group holds each expert of one layer.
class Placement {
 public:
  // Consecutive experts, in shares that differ by at most one.
  Placement(int64_t experts, int ep_size);
  Placement(std::vector<int64_t> owners, int ep_size)
      : owners_(std::move(owners)), ep_size_(ep_size) {}

  bool operator==(const Placement&) const = default;

  [[nodiscard]] int ep_size() const { return ep_size_; }
  [[nodiscard]] const std::vector<int64_t>& owners() const { return owners_; }
  [[nodiscard]] std::vector<int64_t> experts_of(int64_t ep_rank) const;

  // Each expert's index among those of its owner.
  [[nodiscard]] std::vector<int64_t> local_numbers() const;

  // The busiest rank's load over the mean, given each expert's.
  [[nodiscard]] double imbalance(std::span<const int64_t> loads) const;

 private:
  std::vector<int64_t> owners_;
  int ep_size_;
};

// Placements that even out `loads`, which are by layer and expert; or the present ones, if too
// little would be gained. Every rank keeps an expert in each layer, and over all layers no rank
// gets as many as one layer's experts more than another.
std::vector<Placement> rebalance_experts(const std::vector<Placement>& present,
                                         const std::vector<std::vector<int64_t>>& loads);

}  // namespace conclave
