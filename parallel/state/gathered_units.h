#pragma once

#include "parallel/state/shard.h"
#include "parallel/topology/runtime.h"

namespace conclave {

// With parallel.shard_weights, a rank keeps one slice of each large bucket, as in ZeRO-3. This
// gives a unit whole weights and gradients for as long as it computes. All methods are collective
// over the pipeline stage.
class GatheredUnits {
 public:
  // Both must outlive it.
  GatheredUnits(Parameters& parameters, const Runtime& runtime)
      : parameters_(parameters), runtime_(runtime) {}

  // In this order: start the all-gather, wait for it, and free the weights.
  void fetch(int64_t unit);
  void use(int64_t unit);
  void release(int64_t unit);

  // Gradients start at zero. Closing starts their reduce-scatter, after it has finished the last.
  void open_gradients(int64_t unit);
  void close_gradients(int64_t unit);
  // Adds the sum in flight to the slices that this rank keeps.
  void finish_gradients();

 private:
  struct Whole {
    const Bucket* bucket;
    Tensor buffer;
    Pending transfer;
  };

  [[nodiscard]] std::vector<const Bucket*> sharded_buckets(int64_t unit) const;

  Parameters& parameters_;
  const Runtime& runtime_;
  std::map<int64_t, std::vector<Whole>> weights_;  // this and the next are by unit
  std::map<int64_t, std::vector<Whole>> gradients_;
  std::vector<Whole> summing_;
};

}  // namespace conclave
