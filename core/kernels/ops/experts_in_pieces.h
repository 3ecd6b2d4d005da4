#pragma once

#include <memory>

#include "core/kernels/ops/experts.h"

namespace conclave {

// Wraps the kernel `whole` to bound its memory when routing is skewed. A batch with more than
// 2·share assignments is run in pieces of at most `share`, or part by part if it has parts. The
// pieces save no activations: the backward pass recomputes them.
std::shared_ptr<const ExpertsKernel> experts_in_pieces(std::shared_ptr<const ExpertsKernel> whole,
                                                       int64_t share);

// Wraps a kernel that accepts at most one part per batch, and calls it once for each part.
std::shared_ptr<const ExpertsKernel> experts_part_by_part(
    std::shared_ptr<const ExpertsKernel> whole);

// Gives `whole` a batch that has no parts in blocks of this many rows.
std::shared_ptr<const ExpertsKernel> experts_in_blocks(std::shared_ptr<const ExpertsKernel> whole,
                                                       int64_t block);

}  // namespace conclave
