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

// Consecutive rows of a batch that came from one micro-batch. There is at least one.
struct BatchPart {
  int64_t rows;
  int64_t assignments;
};

// R rows, each with up to k of this rank's experts.
struct ExpertBatch {
  Tensor rows;          // [R, D] compute type
  Tensor experts;       // [R, k] int32: index into ExpertWeights, or -1 for none
  Tensor gates;         // [R, k] fp32
  int64_t assignments;  // entries of `experts` that are not -1; at least one
  // If there are parts, each is computed as if it were alone, and results are not added up by row:
  // they have a row for each assignment, in order of part, then of expert, then of row.
  std::vector<BatchPart> parts;

  [[nodiscard]] int64_t result_rows() const { return parts.empty() ? rows.size(0) : assignments; }
};

struct ExpertOutput {
  Tensor rows;  // [R, D]: each row's experts, weighted by their gates and added in top-k order
  std::vector<Tensor> saved;
};

struct ExpertGradients {
  Tensor rows;
  Tensor gates;  // zero where there is no expert
};

// Whether the host has to wait for the device to learn the groups' sizes, and what makes it.
enum class HostWait : std::uint8_t { none, for_the_model, for_the_machine };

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

  [[nodiscard]] virtual HostWait host_wait(const ExpertWeights& weights,
                                           int64_t assignments) const = 0;
};

}  // namespace conclave
