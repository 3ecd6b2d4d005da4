#pragma once

#include "core/kernels/adamw.h"
#include "core/model/parameters.h"
#include "parallel/mesh.h"

namespace conclave {

// AdamW with its state divided among the ranks that share each parameter (ZeRO-1).
// Across the job, every element of every parameter belongs to exactly one shard.
class ShardedOptimizer {
 public:
  ShardedOptimizer(const OptimizerConfig& config, const Parameters& parameters, const Mesh& mesh,
                   const AdamWKernel& kernel);

  // This rank's part of one bucket.
  struct Shard {
    Bucket bucket;
    std::shared_ptr<Communicator> group;
    AdamWSpec spec;
    AdamWShard state;
    std::vector<Segment> segments;  // offsets within `state`
  };

  [[nodiscard]] const std::vector<Shard>& shards() const { return shards_; }

  // Collective. Each rank reads only its shards; the weights then reach the other replicas.
  void load_weights(const TensorSource& source) const;
  void load_moments(const TensorSource& source) const;

  // Collective. Sums the gradients into the shards, and returns the global norm: an fp32 scalar
  // on the device, equal on all ranks.
  [[nodiscard]] Tensor reduce_gradients() const;

  // Collective. Clips and applies the gradients, unless the norm is not finite, and zeroes them.
  // `step` holds an AdamWStep.
  void update(const Tensor& step, const Tensor& norm) const;

 private:
  void share_weights() const;

  std::shared_ptr<Communicator> world_;
  const AdamWKernel& kernel_;
  std::vector<Shard> shards_;
};

}  // namespace conclave
