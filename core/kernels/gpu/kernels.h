#pragma once

#include "core/kernels/gpu/runner.h"
#include "core/kernels/kernels.h"

namespace conclave::gpu {

// The tuned GPU kernels, launched through `runner`.
Kernels make_kernels(const std::string& name, const SharedRunner& runner);

std::shared_ptr<const AttentionKernel> make_attention(SharedRunner runner);
// This kernel accepts only batches of at most one part; see experts_part_by_part.
std::shared_ptr<const ExpertsKernel> make_experts(SharedRunner runner,
                                                  std::shared_ptr<const RowsKernel> rows);

// Adds RMSNorm's weight gradient to gamma.grad. `x`, the norm's input, is [rows, width] and may be
// a slice of wider rows. Each segment of gamma's size in `x` has its 1 / RMS in `rstd`.
void add_gamma_gradient(const Runner& runner, const Tensor& x, const Tensor& d_y,
                        const Tensor& rstd, const Weight& gamma);

}  // namespace conclave::gpu
