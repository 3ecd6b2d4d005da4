#pragma once

// Muon's constants, which are torch.optim.Muon's defaults.

#include "core/kernels/ops/adamw_spec.h"

namespace conclave {

constexpr float muon_new_share = 0.05F;  // 1 - momentum

// One Newton-Schulz step is X ← a·X + (b·A + c·A²)·X, where A = X·Xᵀ and X is not tall.
struct NewtonSchulz {
  static constexpr int steps = 5;
  static constexpr float a = 3.4445F;
  static constexpr float b = -4.775F;
  static constexpr float c = 2.0315F;
  static constexpr float least_norm = 1e-7F;
};

// A GPU orthogonalises at most this many elements at once, or else one matrix.
constexpr int64_t muon_batch_elements = int64_t{1} << 26;

inline double newton_schulz_flops(int64_t rows, int64_t columns) {
  const auto side = static_cast<double>(smaller(rows, columns));
  return NewtonSchulz::steps * side * (4.0 * static_cast<double>(rows * columns) + 2 * side * side);
}

// Gives an orthogonal matrix the root mean square of a typical AdamW update, which is 0.2.
inline float muon_scale(int64_t rows, int64_t columns) {
  return 0.2F * std::sqrt(static_cast<float>(rows > columns ? rows : columns));
}

}  // namespace conclave
