#pragma once

#include <deque>

#include "core/kernels/ops/adamw.h"
#include "core/model/parameters.h"
#include "parallel/topology/mesh.h"

namespace conclave {

// AdamW with its state divided among the ranks that share each parameter (ZeRO-1).
// Across the job, every element of every parameter belongs to exactly one shard.
// All methods but `shards` are collective.
class ShardedOptimizer {
 public:
  // Keeps references to the mesh and the kernel.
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

  // In order of unit. A bucket that is empty here, and so on this rank's replicas, has none.
  [[nodiscard]] const std::vector<Shard>& shards() const { return shards_; }

  // Each rank reads only its shards; the weights then reach the other replicas.
  void load_weights(const TensorSource& source);
  void load_moments(const TensorSource& source) const;

  // Starts to sum the gradients of this unit and all later ones.
  void start_reduction(int64_t unit);

  // Finishes summing all gradients into the shards, and returns the global norm: an fp32 scalar on
  // the device, equal on all ranks. If any rank's `loss` is not finite, neither is the norm.
  [[nodiscard]] Tensor reduce_gradients(const Tensor& loss);

  // Clips and applies the gradients, unless the norm is not finite, and zeroes them. `step` holds
  // an AdamWStep. The model's weights are out of date until they have been fetched.
  void update(const Tensor& step, const Tensor& norm);

  // Brings the weights up to date as far as `unit`, and starts on those of the next.
  void gather_weights(int64_t unit = INT32_MAX);

  // Fills `fresh`, which replaces a layer's expert bucket, and its optimizer state, from the ranks
  // that held those experts. Each rank must have an expert both before and after.
  void move_experts(const Bucket& fresh, const Placement& before, const Placement& after);

 private:
  [[nodiscard]] Shard make_shard(const Bucket& bucket) const;
  void start_gathering(int64_t unit);
  void finish_gathering(int64_t unit);

  OptimizerConfig config_;
  const Mesh& mesh_;
  const AdamWKernel& kernel_;
  std::vector<Shard> shards_;
  std::vector<Pending> reductions_;  // of the last shards, last first
  size_t fetched_ = 0;               // shards whose weights are up to date
  std::deque<Pending> gatherings_;   // of the shards after those
};

}  // namespace conclave
