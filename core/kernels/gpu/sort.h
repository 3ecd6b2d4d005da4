#pragma once

#include "core/kernels/gpu/runner.h"
#include "core/kernels/ops/experts.h"

namespace conclave::gpu {

// A stable counting sort of [R, k] choices by expert, in three launches and with no host wait.
// A "slot" is an assignment's index in the sorted order.
class ExpertSort {
 public:
  // Counts. `order`, [E] int32, may give each expert another position than its number.
  ExpertSort(const Runner& runner, const Tensor& experts, int64_t expert_count,
             const Tensor& order = {});

  // For a kernel that reads the running totals, before they are placed.
  [[nodiscard]] const warp::SortArgs& arguments() const { return arguments_; }

  struct Sorted {
    Tensor slots;       // [R, k] int32: the slot of each assignment, or -1
    Tensor slot_rows;   // [slots + any spare rows, 1] int32: the input row of each slot
    Tensor slot_gates;  // [slots] fp32
    Tensor ends;        // [E] int32: one past each expert's last slot
  };

  // Call one of these, once. The caller allocates `slot_rows`.
  [[nodiscard]] Sorted place(const ExpertBatch& batch, const Tensor& slot_rows) const;
  [[nodiscard]] Tensor slots() const;

 private:
  const Runner& runner_;
  Tensor experts_;
  Tensor counters_;
  warp::SortArgs arguments_;
  int64_t warps_;
};

// The gates' gradient, [R, k], from terms [slots, any] that are summed for each slot.
Tensor gate_gradients(const Runner& runner, const Tensor& terms, const Tensor& slots);

}  // namespace conclave::gpu
