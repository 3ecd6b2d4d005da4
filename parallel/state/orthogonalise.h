#pragma once

#include "parallel/topology/runtime.h"

namespace conclave {

// This rank's equal slice of a bucket's update, in bf16.
struct Direction {
  const Bucket* bucket;
  Tensor slice;
};

// Collective over the ranks that share these buckets. Orthogonalises each of their projections in
// place. One that lies within a slice stays on its rank. One that the slices cut through is put
// together on the rank with the least work, and its pieces are sent back.
void orthogonalise(const std::vector<Direction>& directions, const Runtime& runtime);

}  // namespace conclave
