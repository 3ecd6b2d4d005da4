#pragma once

#include <functional>
#include <set>

#include "core/kernels/tensor.h"

namespace conclave::gpu {

// Each is [sequences, heads, T, h], and a leaf of the autograd graph.
struct AttentionInputs {
  Tensor queries;
  Tensor keys;
  Tensor values;
};

// Causal attention on whichever of LibTorch's back ends suits the GPU, the type and the head size.
// One that throws is not used again. `repeatable` keeps to kernels that add in a fixed order.
// LibTorch's process-wide flags are changed for each call, and put back as they were found.
class AttentionBackEnds {
 public:
  // Autograd records the result, so that the backward pass is that of the same back end.
  [[nodiscard]] Tensor forward(const AttentionInputs& inputs, bool repeatable);

  // The gradients of the queries, keys and values.
  [[nodiscard]] std::vector<Tensor> backward(const AttentionInputs& inputs, const Tensor& output,
                                             const Tensor& d_output, bool repeatable);

  // Runs both passes, so that what fails does so now, and names the back end that is left.
  [[nodiscard]] std::string choose(const AttentionInputs& inputs, bool repeatable);

 private:
  // Calls `attempt` until it returns, with one back end fewer after each exception.
  void with_fallback(const AttentionInputs& inputs, bool repeatable,
                     const std::function<void()>& attempt);

  std::set<int64_t> failed_;  // values of at::SDPBackend
};

}  // namespace conclave::gpu
