#pragma once

#include <functional>
#include <set>

#include "core/kernels/gpu/attention_forms.h"

namespace conclave::gpu {

// Causal attention on whichever LibTorch back end suits the GPU, the type and the head size. A back
// end that throws is not used again. `repeatable` allows only deterministic kernels. Each call
// changes LibTorch's process-wide flags and restores them afterwards.
class AttentionBackEnds {
 public:
  // The result is recorded by autograd, so that the backward pass uses the same back end.
  [[nodiscard]] Tensor forward(const AttentionInputs& inputs, bool repeatable);

  // Returns the gradients of the inputs' leaves.
  [[nodiscard]] std::vector<Tensor> backward(const AttentionInputs& inputs, const Tensor& output,
                                             const Tensor& d_output, bool repeatable);

  // Runs a forward and a backward pass, so that broken back ends fail now. Returns the name of the
  // back end that works.
  [[nodiscard]] std::string choose(const AttentionInputs& inputs, bool repeatable);

 private:
  // Retries `attempt` until it succeeds, disabling the current back end after each exception.
  void with_fallback(const AttentionInputs& inputs, bool repeatable,
                     const std::function<void()>& attempt);

  [[nodiscard]] Tensor attend(const AttentionInputs& inputs);

  AttentionForms forms_;
  std::set<int64_t> failed_;  // values of at::SDPBackend
};

}  // namespace conclave::gpu
