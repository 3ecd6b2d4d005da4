#pragma once

#include "core/kernels/tensor.h"
#include "core/kernels/warp/copies.h"

namespace conclave {

// Where tokens are sent for each expert. Both are [E] int32.
struct ExpertTable {
  Tensor destinations;  // from 0 to P - 1, or -1 if the expert's tokens go to none of them
  Tensor numbers;       // the expert's number at its destination
};

// The places that hold each expert, as warp/copies.h describes them. All are int32.
struct HoldingTable {
  Tensor firsts;        // [E + 1]
  Tensor destinations;  // by holding
  Tensor identity;      // [E]: 0, 1, 2 and so on
  int64_t destination_count = 0;
};

// How N tokens are sent to P destinations: as S rows, in order of destination and then of token.
// A token has one row for each destination that has any of its experts. The host does not know S
// yet, so the last three tensors have spare rows, whose contents are unspecified.
struct SendPlan {
  Tensor slots;    // [N, P] int32: the row in which each token goes to each destination, or -1
  Tensor tokens;   // [S or more, 1] int32: the token in each row
  Tensor experts;  // [S or more, k] int32: its experts' numbers there, or -1 for another's expert
  Tensor gates;    // [S or more, k] fp32

  // Uninitialised, for `experts` [N, k].
  static SendPlan allocate(const Tensor& experts, int64_t destinations) {
    const int64_t rows = experts.size(0) * std::min(destinations, experts.size(1)) + 1;
    return {experts.new_empty({experts.size(0), destinations}), experts.new_empty({rows, 1}),
            experts.new_empty({rows, experts.size(1)}),
            conclave::allocate(experts, {rows, experts.size(1)}, at::kFloat)};
  }
};

// Moves whole rows of a matrix, and plans such moves. Indices are int32, and sums are taken in fp32
// in a fixed order. The tuned forms never wait for the device.
class RowsKernel {
 public:
  virtual ~RowsKernel() = default;

  // result[i] = Σ_j rows[slots[i, j]], leaving out slots of -1. With one column it is a gather.
  [[nodiscard]] virtual Tensor gather_sum(const Tensor& rows, const Tensor& slots) const = 0;

  // The rows of a quantised matrix at `indices` [N], as [N, columns] of `type`.
  [[nodiscard]] virtual Tensor gather_decoded(const Weight& matrix, const Tensor& indices,
                                              at::ScalarType type) const = 0;

  // target[indices[i]] += rows[i], where the target is a gradient buffer.
  virtual void scatter_add(const Tensor& rows, const Tensor& indices,
                           const Tensor& target) const = 0;

  // `experts` and `gates` are [N, k], and an expert may be -1. It fills `counts`, [P, 2] int32,
  // with each destination's number of rows and of assignments. Without `gates` it does only that.
  [[nodiscard]] virtual SendPlan plan_send(const Tensor& experts, const Tensor& gates,
                                           const ExpertTable& table,
                                           const Tensor& counts) const = 0;

  // Sorts the choices, [N, k], by order[expert] and then by token, and returns each one's index, or
  // -1 where the expert is -1. `order` is a permutation of the experts.
  [[nodiscard]] virtual Tensor sort_choices(const Tensor& experts, const Tensor& order) const = 0;

  // Gives each choice, [N, k], one of its expert's holdings, or -1 where the expert is -1.
  // `counts`, [E] int64, is how many choices each expert has. N must not be 0.
  [[nodiscard]] Tensor divide_choices(const Tensor& experts, const Tensor& counts,
                                      const HoldingTable& table) const;

 protected:
  // Runs the two kernels in turn. By default that is on the host, which the tensors must be on.
  virtual void divide(const warp::DivideLoads& loads, const warp::ChooseHoldings& choices) const;
  [[nodiscard]] virtual bool divides_on_device() const { return false; }
};

}  // namespace conclave
