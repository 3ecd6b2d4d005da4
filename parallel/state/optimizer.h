#pragma once

#include "parallel/state/shard.h"
#include "parallel/topology/runtime.h"

namespace conclave {

// An update rule. The ParameterStore keeps its state, and checkpoints save it.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  // It keeps one tensor per prefix for each parameter of this kind, starting at zero. The last is
  // never negative, since a Shard uses its sign. Checkpoints hold them in fp32, as prefix +
  // parameter.
  [[nodiscard]] virtual std::span<const char* const> state_prefixes(ParameterKind kind) const = 0;
  [[nodiscard]] virtual at::ScalarType state_type(ParameterKind kind) const = 0;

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
