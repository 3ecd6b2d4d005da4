#pragma once

#include "core/kernels/gpu/runner.h"
#include "core/kernels/gpu_options.h"
#include "core/kernels/kernels.h"

namespace conclave::gpu {

// The tuned GPU kernels, launched through `runner`.
Kernels make_kernels(const std::string& name, const SharedRunner& runner,
                     const GpuOptions& options);

// The first takes no documents; see attention_by_group. The second passes it what it cannot take.
std::shared_ptr<const AttentionKernel> make_library_attention(SharedRunner runner);
std::shared_ptr<const AttentionKernel> make_flash_attention(
    SharedRunner runner, std::shared_ptr<const AttentionKernel> library);

std::shared_ptr<const RecurrentKernel> make_recurrent(SharedRunner runner);
std::shared_ptr<const RowsKernel> make_rows(SharedRunner runner);
std::shared_ptr<const HeadKernel> make_head(SharedRunner runner, const GpuOptions& options);

// These two accept only batches of at most one part; see experts_part_by_part.
std::shared_ptr<const ExpertsKernel> make_library_experts(SharedRunner runner,
                                                          std::shared_ptr<const RowsKernel> rows);
// It passes the shapes that it cannot take to `library`.
std::shared_ptr<const ExpertsKernel> make_fused_experts(
    SharedRunner runner, std::shared_ptr<const RowsKernel> rows,
    std::shared_ptr<const ExpertsKernel> library);

// AttentionKernel's `append` and `attend`. Their launches do not depend on the batch.
void append_to_pages(const Runner& runner, const Tensor& qkv, const AttentionSpec& spec,
                     const KeyValueCache& cache);
Tensor attend_to_pages(const Runner& runner, const Tensor& qkv, const AttentionSpec& spec,
                       const KeyValueCache& cache);

// grad += terms, for either kind of gradient buffer. Both are contiguous.
void add_to_gradient(const Runner& runner, const Tensor& terms, const Tensor& grad);

// grad += left·right, likewise.
void add_product(const Runner& runner, const Tensor& left, const Tensor& right, const Tensor& grad);

// Adds RMSNorm's weight gradient to gamma.grad, if any. `x`, the norm's input, is [rows, width] and
// may be a slice of wider rows. Each segment of gamma's size in `x` has its 1 / RMS in `rstd`.
void add_gamma_gradient(const Runner& runner, const Tensor& x, const Tensor& d_y,
                        const Tensor& rstd, const Weight& gamma);

}  // namespace conclave::gpu
