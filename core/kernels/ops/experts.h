#pragma once

#include <vector>

#include "core/kernels/support/deferral.h"
#include "core/kernels/tensor.h"
#include "core/options.h"

namespace conclave {

// The weights of this rank's experts. E counts only those experts. `up` and `down` may each be
// quantised, in a format of its own.
struct ExpertWeights {
  Weight up;    // [E, F, D]; if gated [E, 2F, D], the gate projection first
  Weight down;  // [E, D, F]
  Activation activation;
  // In the compute type, and both or neither. The gate multiplies `down_bias` too.
  Weight up_bias;      // [E, F] or [E, 2F]
  Weight down_bias;    // [E, D]
  Adapter up_adapter;  // both or neither
  Adapter down_adapter;
};

// A run of consecutive rows of an ExpertBatch that came from one block of tokens. It has
// rows, but perhaps no assignment.
struct BatchPart {
  int64_t rows;
  int64_t assignments;
};

// The input of the experts: R token rows, each assigned to up to k of this rank's experts.
struct ExpertBatch {
  Tensor rows;          // [R, D] compute type
  Tensor experts;       // [R, k] int32: index into ExpertWeights, or -1 for none
  Tensor gates;         // [R, k] fp32
  int64_t assignments;  // the number of entries of `experts` that are not -1; at least 1
  // Only reproducible mode splits a batch into parts. Each part is then computed as if it were
  // alone, and a row's expert outputs are not summed: the result has one row per assignment, sorted
  // by part, then expert, then row.
  std::vector<BatchPart> parts;
  // A recomputed forward pass wants only what is saved, so it may skip the down projection and
  // leave its result's rows undefined.
  bool wants_output = true;

  [[nodiscard]] int64_t result_rows() const { return parts.empty() ? rows.size(0) : assignments; }
};

struct ExpertOutput {
  // [result_rows(), D]: each row's expert outputs, weighted by their gates and, if the batch has no
  // parts, summed in top-k order.
  Tensor rows;
  std::vector<Tensor> saved;  // for the backward pass
};

struct ExpertGradients {
  Tensor rows;   // [result_rows(), D]
  Tensor gates;  // [R, k]; zero where the expert index is -1
};

// Whether the host must synchronise with the device to read each expert's row count, and why:
// `for_settings` if the settings (shapes, precision or kernels) require it, and `for_device`
// if the grouped GEMM is missing or has failed on this GPU.
enum class HostWait : std::uint8_t { none, for_settings, for_device };

// The experts' MLPs. For row r, with e = experts[r, j]:
//   output[r] = Σ_j down[e] · (gates[r, j] · activation(up[e] · rows[r]))
// The tuned forms (cpu/experts.cpp, gpu/fused_experts.cpp and gpu/library_experts.cpp) sort the
// assignments by expert, so that each projection is one product for each expert.
class ExpertsKernel {
 public:
  virtual ~ExpertsKernel() = default;

  [[nodiscard]] virtual ExpertOutput forward(const ExpertBatch& batch,
                                             const ExpertWeights& weights) const = 0;

  // May overwrite `saved`. The products for the gradients of `up` and `down` may go to `later`.
  [[nodiscard]] virtual ExpertGradients backward(const Tensor& d_output, const ExpertBatch& batch,
                                                 const std::vector<Tensor>& saved,
                                                 const ExpertWeights& weights,
                                                 DeferredProducts* later) const = 0;

  // Whether a batch with this many assignments makes the host wait for the device.
  [[nodiscard]] virtual HostWait host_wait(const ExpertWeights& weights,
                                           int64_t assignments) const = 0;
};

}  // namespace conclave
