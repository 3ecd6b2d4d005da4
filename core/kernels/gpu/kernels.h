#pragma once

#include "core/kernels/gpu/runner.h"
#include "core/kernels/kernels.h"

namespace conclave::gpu {

Kernels make_kernels(const std::string& name, const SharedRunner& runner);

std::shared_ptr<const AttentionKernel> make_attention(SharedRunner runner);
// For batches of at most one part.
std::shared_ptr<const ExpertsKernel> make_experts(SharedRunner runner,
                                                  std::shared_ptr<const RowsKernel> rows);

// gamma.grad += its gradient. `x` is [rows, width], perhaps a slice of wider rows, and each run of
// gamma's size in it was normalised by its entry in `inverses`.
void add_gamma_gradient(const Runner& runner, const Tensor& x, const Tensor& d_y,
                        const Tensor& inverses, const Weight& gamma);

}  // namespace conclave::gpu
