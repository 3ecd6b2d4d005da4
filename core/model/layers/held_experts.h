#pragma once

#include <optional>

#include "core/model/layers/mlp.h"

namespace conclave {

// The routed experts that a rank holds in one layer: its own, and the copies in its spare slots.
// Those are two stacks of weights, so the kernel runs on each, and the results are merged.
class HeldExperts {
 public:
  // `prefix` begins the names of their parameters.
  HeldExperts(const MlpSpec& spec, const std::string& prefix, const LayerContext& context);

  // What the kernel has saved, for the own experts and for the copies.
  using Saved = std::array<std::vector<Tensor>, 2>;

  // As the kernel's passes on one batch of all the assignments, but there may be none.
  [[nodiscard]] Tensor forward(Arrivals arrivals, bool wants_output, Saved& saved) const;
  [[nodiscard]] ExpertGradients backward(const Tensor& d_output, const Arrivals& arrivals,
                                         const Saved& saved, DeferredProducts* later) const;

  [[nodiscard]] HostWait host_wait(int64_t assignments) const {
    return kernels_.experts->host_wait(own_.as_experts(), assignments);
  }

 private:
  const Kernels& kernels_;
  MlpWeights own_;
  std::optional<MlpWeights> copies_;
};

}  // namespace conclave
