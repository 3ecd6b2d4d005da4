#pragma once

#include <memory>

#include "core/kernels/experts.h"

namespace conclave {

// Bounds the memory that `whole` takes when routing is skewed. A batch with more than twice
// `share` assignments goes through it in pieces of at most `share`. Nothing is saved of those, and
// the backward pass computes each one again.
std::shared_ptr<const ExpertsKernel> experts_in_pieces(std::shared_ptr<const ExpertsKernel> whole,
                                                       int64_t share);

}  // namespace conclave
