#pragma once

#include "core/model/parameters.h"
#include "parallel/topology/runtime.h"

namespace conclave {

// This rank's part of one bucket. The ranks of `group` hold the same bucket, and each owns an
// equal, flat slice of it, which may cut through a matrix. All tensors here have that slice's
// length.
struct Shard {
  Bucket bucket;
  std::shared_ptr<Communicator> group;
  Tensor value;   // a view of bucket.value
  Tensor grad;    // a view of bucket.grad
  Tensor master;  // the fp32 weights: `value` itself, or else what `value` is rounded from
  std::vector<Tensor> state;      // fp32, in the order of Optimizer::state_prefixes
  std::vector<Segment> segments;  // which parameters the slice holds
};

// An update rule. The ParameterStore keeps its state, and checkpoints save it.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  // It keeps one fp32 tensor per prefix for each parameter of this kind, starting at zero.
  // Checkpoints name them prefix + parameter.
  [[nodiscard]] virtual std::span<const char* const> state_prefixes(ParameterKind kind) const = 0;

  // Uploads what depends on the step, such as the learning rate, to a fixed address on the device.
  // Steps count from 1.
  virtual void begin_step(int64_t step) = 0;

  // Clips and applies the shard's gradient, refreshes `value`, and zeroes `grad`. `norm` is the
  // global gradient norm, an fp32 scalar on the device. If it is not finite, only `grad` changes.
  virtual void update(const Shard& shard, const Tensor& norm) const = 0;
};

// The optimizer that the configuration asks for. The runtime's device must outlive it.
std::unique_ptr<Optimizer> make_optimizer(const Config& config, const Runtime& runtime);

}  // namespace conclave
