#pragma once

#include "core/model/layers/dispatcher.h"
#include "parallel/experts/copies.h"
#include "parallel/topology/runtime.h"

namespace conclave {

// The choices that an expert group has dispatched in one layer. Every rank of it has the same, from
// the sizes that it waits for in any case.
struct LayerLoad {
  std::vector<int64_t> by_rank;
  std::vector<int64_t> by_expert;  // empty if it is not wanted
};

struct DispatchOptions {
  // In reproducible mode: the most blocks of tokens that a rank has in a micro-batch. Nothing is
  // then relayed, and each expert's result comes back on its own, to be added in top-k order.
  int64_t blocks = 0;
  Copies copies{};
  // A block's choices of one expert cannot be divided in reproducible mode, so there each rank is
  // given one of its copies by these loads.
  std::span<const int64_t> expected{};
  std::shared_ptr<LayerLoad> load{};  // if set, every dispatch adds to it
};

// Sends each token once to every rank of the expert group that serves one of its experts, and
// gets one partial sum back from each. Where several ranks share a host, the token crosses to
// that host once, and is passed on there. For a group of one this is the local dispatcher.
SharedDispatcher make_dispatcher(const Runtime& runtime, const Placement& placement,
                                 const DispatchOptions& options = {});

}  // namespace conclave
