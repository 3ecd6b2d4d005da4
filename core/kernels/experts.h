#pragma once

#include <vector>

#include "core/kernels/tensor.h"
#include "core/options.h"

namespace conclave {

// The experts that this rank holds.
struct ExpertWeights {
  Weight up;    // [E, F, D]; for swiglu [E, 2F, D], the gate projection first
  Weight down;  // [E, D, F]
  Activation activation;
};

// R rows, each with up to k of this rank's experts.
struct ExpertBatch {
  Tensor rows;          // [R, D] compute type
  Tensor experts;       // [R, k] int32: index into ExpertWeights, or -1 for none
  Tensor gates;         // [R, k] fp32
  int64_t assignments;  // entries of `experts` that are not -1; at least one
};

struct ExpertOutput {
  Tensor rows;  // [R, D]: each row's experts, weighted by their gates and added in top-k order
  std::vector<Tensor> saved;
};

struct ExpertGradients {
  Tensor rows;
  Tensor gates;  // zero where there is no expert
};

// Sort by expert, gather, both projections, activation, gate weighting and combine.
class ExpertsKernel {
 public:
  virtual ~ExpertsKernel() = default;

  [[nodiscard]] virtual ExpertOutput forward(const ExpertBatch& batch,
                                             const ExpertWeights& weights) const = 0;

  // May overwrite `saved`.
  [[nodiscard]] virtual ExpertGradients backward(const Tensor& d_output, const ExpertBatch& batch,
                                                 const std::vector<Tensor>& saved,
                                                 const ExpertWeights& weights) const = 0;

  // Whether the host has to wait for the device to learn the groups' sizes.
  [[nodiscard]] virtual bool waits_for_device(const ExpertWeights& weights) const = 0;
};

}  // namespace conclave
