#pragma once

#include "parallel/state/shard.h"
#include "parallel/topology/runtime.h"

namespace conclave {

// The update rule: Muon for the buckets that are orthogonalised, and AdamW for all others. The
// ParameterStore keeps its state, which core/optim/optimizer_state.h names and which starts at
// zero.
class Optimizer {
 public:
  // The runtime must outlive it.
  Optimizer(const Config& config, const Runtime& runtime);

  [[nodiscard]] at::ScalarType state_type(ParameterKind kind) const;

  // Uploads what depends on the step, such as the learning rate, to a fixed address on the device.
  // Steps count from 1.
  void begin_step(int64_t step);

  // Collective. Clips and applies each shard's gradient, refreshes `value`, and zeroes `grad`.
  // `norm` is the global gradient norm, an fp32 scalar on the device. If it is not finite, only
  // `grad` changes.
  void update(std::span<const Shard> shards, const Tensor& norm) const;

 private:
  void adamw(const Shard& shard, const Tensor& norm) const;
  // The shards must have the same replicas.
  void muon(const std::vector<const Shard*>& shards, const Tensor& norm) const;

  OptimizerConfig config_;
  int64_t total_steps_;
  uint64_t rounding_key_;
  const Runtime& runtime_;
  Tensor step_;  // an AdamWStep
};

}  // namespace conclave
