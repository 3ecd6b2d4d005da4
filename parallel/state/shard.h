#pragma once

#include "core/model/parameters.h"
#include "parallel/comm/communicator.h"

namespace conclave {

// This rank's part of one bucket. The ranks of `group` hold the same buffers, and each owns an
// equal, flat slice of them, which may cut through a matrix. All tensors here have that slice's
// length. A sharded bucket's buffers are one rank's alone.
struct Shard {
  Bucket bucket;
  std::shared_ptr<Communicator> group;
  Tensor value;     // a view of bucket.value
  Tensor grad;      // a view of bucket.grad
  Tensor low_bits;  // if `value` is bf16: the rest of the master weights (compact_state.h)
  // In the order of state_prefixes. With `low_bits`, the sign of AdamW's second moment is a part of
  // the master weights too.
  std::vector<Tensor> state;
  std::vector<Segment> segments;  // which parameters the slice holds

  [[nodiscard]] bool has_marks() const { return low_bits.defined() && state.size() == 2; }

  // What lasts from step to step: `value`, any `low_bits`, and `state`.
  [[nodiscard]] std::vector<Tensor> kept() const;

  // These give and take fp32 values on the host, however the shard keeps them. `stored` is 0 for
  // the master weights, and i + 1 for state[i].
  void read(size_t stored, int64_t offset, std::span<float> out) const;
  void write(size_t stored, int64_t offset, std::span<const float> values) const;
};

// Collective. Starts the reduce-scatter of a bucket's whole gradient.
[[nodiscard]] Pending start_summing(Communicator& replicas, const Tensor& grad);

}  // namespace conclave
