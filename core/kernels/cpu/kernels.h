#pragma once

#include "core/kernels/cpu/product.h"
#include "core/kernels/kernels.h"

namespace conclave::cpu {

// The tuned CPU kernels on one instruction set. Their results do not depend on the thread count.
Kernels make_kernels(const Routines& simd);

std::shared_ptr<const AttentionKernel> make_attention(const Routines& simd);
std::shared_ptr<const RecurrentKernel> make_recurrent(const Routines& simd);
std::shared_ptr<const ExpertsKernel> make_experts(const Routines& simd,
                                                  std::shared_ptr<const RowsKernel> rows);
std::shared_ptr<const RowsKernel> make_rows(const Routines& simd);
std::shared_ptr<const HeadKernel> make_head(const Routines& simd);
std::shared_ptr<const LogitsKernel> make_logits(const Routines& simd);
std::shared_ptr<const MuonKernel> make_muon(const Routines& simd);

// A row's log-sum-exp, from what Routines::exponentiate has found for each tile of it.
float log_sum_of_tiles(const float* maxima, const float* sums, int64_t tiles, int64_t stride);

inline Type type_of(const Tensor& tensor) { return static_cast<Type>(tensor.element_size()); }

// Views a contiguous tensor as a matrix, with all dimensions but the last flattened into rows.
inline Matrix matrix(const Tensor& tensor) {
  TORCH_CHECK(tensor.is_contiguous(), "CPU kernels take contiguous tensors");
  return {tensor.data_ptr(), type_of(tensor), tensor.size(-1)};
}

// The same for a weight's value, which may be quantised.
Matrix matrix(const Weight& weight);

// Adds each row of `rows` to `target`, in order. This reduces per-block partial sums
// deterministically.
inline void add_rows(const Routines& simd, const Tensor& rows, const Tensor& target) {
  const Matrix source = matrix(rows);
  const Matrix sums = matrix(target);
  parallel_blocks(target.numel(), 4096, [&](Range columns) {
    for (int64_t row = 0; row < rows.size(0); ++row) {
      simd.add(source.from(row, columns.begin), sums.from(0, columns.begin), columns.size());
    }
  });
}

}  // namespace conclave::cpu
