#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace conclave {

// Which member of an expert group holds each expert of one layer.
class Placement {
 public:
  // Consecutive experts, in shares that differ by at most one.
  Placement(int64_t experts, int members);
  Placement(std::vector<int64_t> owners, int members)
      : owners_(std::move(owners)), members_(members) {}

  bool operator==(const Placement&) const = default;

  [[nodiscard]] int members() const { return members_; }
  [[nodiscard]] const std::vector<int64_t>& owners() const { return owners_; }
  [[nodiscard]] std::vector<int64_t> experts_of(int64_t member) const;

  // Each expert's index among those of its owner.
  [[nodiscard]] std::vector<int64_t> local_numbers() const;

  // The busiest member's load over the mean, given each expert's.
  [[nodiscard]] double imbalance(std::span<const int64_t> loads) const;

 private:
  std::vector<int64_t> owners_;
  int members_;
};

// Placements that even out `loads`, which are by layer and expert; or the present ones, if too
// little would be gained. Every member keeps an expert in each layer, and over all layers no member
// gets as many as one layer's experts more than another.
std::vector<Placement> follow_load(const std::vector<Placement>& present,
                                   const std::vector<std::vector<int64_t>>& loads);

}  // namespace conclave
