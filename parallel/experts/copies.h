#pragma once

#include <algorithm>

#include "parallel/experts/placement.h"

// Which of a layer's experts have copies in other ranks' spare slots. Nothing here communicates.

namespace conclave {

// One slot of one rank of an expert group, and the expert in it.
struct Copy {
  int64_t rank;
  int64_t slot;
  int64_t expert;

  auto operator<=>(const Copy&) const = default;
};
using Copies = std::vector<Copy>;

// Every place that holds an expert, in order of expert, and the owner first.
struct Holdings {
  Holdings(const Placement& placement, const Copies& copies);

  // The most even division of `loads`, which has one entry for each expert.
  struct Division {
    std::vector<int64_t> shares;  // by holding
    std::vector<int64_t> by_rank;

    [[nodiscard]] int64_t busiest() const { return std::ranges::max(by_rank); }
  };
  [[nodiscard]] Division divide(std::span<const int64_t> loads) const;

  // For each expert, the holding that takes all of one rank's choices of it. Over all ranks they
  // come as near as they can to the division of `loads`.
  [[nodiscard]] std::vector<int32_t> chosen_by(int rank, std::span<const int64_t> loads) const;

  [[nodiscard]] int64_t experts() const { return std::ssize(firsts) - 1; }

  int ep_size;
  std::vector<int32_t> firsts;   // each expert's first holding, and then their number
  std::vector<int32_t> ranks;    // by holding, as are the next two
  std::vector<int32_t> numbers;  // at that rank, whose slots are numbered after its own experts
  std::vector<bool> is_copy;
};

struct CopyRules {
  int64_t slots;
  double cost = 0;  // of sending or holding one copy for a step, in rows of an expert's work
  std::vector<int> hosts{};  // of each rank; empty if all have one
};

// The copies that even out `loads`, or none if they would not pay. `present` is kept if it does
// nearly as well, and otherwise a copy that stays on its rank stays in its slot.
Copies choose_copies(const Placement& placement, std::span<const int64_t> loads,
                     const Copies& present, const CopyRules& rules);

}  // namespace conclave
