#pragma once

#include <memory>

#include "core/kernels/ops/experts.h"

namespace conclave {

// Bounds the memory that `whole` takes when routing is skewed. A batch with more than twice
// `share` assignments goes through it in pieces of at most `share`, which are its parts if it has
// any. Nothing is saved of those, and the backward pass computes each one again.
std::shared_ptr<const ExpertsKernel> experts_in_pieces(std::shared_ptr<const ExpertsKernel> whole,
                                                       int64_t share);

// For a kernel that takes at most one part at a time.
std::shared_ptr<const ExpertsKernel> experts_part_by_part(
    std::shared_ptr<const ExpertsKernel> whole);

}  // namespace conclave
