#pragma once

#include "core/model/layers/moe_layer.h"
#include "parallel/topology/runtime.h"

namespace conclave {

// One rank's part of a single trainable MoE layer, for `bench moe` and conclave::Moe. Its
// parameters are named as in a model's first layer, and start at zero. Its sums are ordinary
// floating-point ones, whatever parallel.reproducible says.
class ShardedMoe {
 public:
  ShardedMoe(const Config& config, const Runtime& runtime);
  ShardedMoe(const ShardedMoe&) = delete;
  ShardedMoe& operator=(const ShardedMoe&) = delete;

  [[nodiscard]] const Runtime& runtime() const { return runtime_; }
  [[nodiscard]] const Catalogue& catalogue() const { return catalogue_; }
  [[nodiscard]] const Parameters& parameters() const { return parameters_; }
  [[nodiscard]] const MoeLayer& layer() const { return layer_; }

  // The global numbers of this rank's experts.
  [[nodiscard]] std::vector<int64_t> experts() const;

  // Another layer on the same weights. The kernels must outlive it.
  [[nodiscard]] MoeLayer with_kernels(const Kernels& kernels) const;

 private:
  MoeSpec spec_;
  Runtime runtime_;
  Placement placement_;
  Catalogue catalogue_;
  Parameters parameters_;
  std::vector<SharedDispatcher> dispatchers_;
  MoeLayer layer_;
};

}  // namespace conclave
