#pragma once

#include <memory>

#include "core/kernels/tensor.h"

namespace conclave {

// How one micro-batch's tokens reach their experts in one layer. `dispatch` and `combine` are each
// other's backward pass. Whoever shares the experts must make the same calls in the same order.
class Route {
 public:
  Route(Tensor experts, int64_t assignments)
      : experts_(std::move(experts)), assignments_(assignments) {}
  virtual ~Route() = default;

  // [N, any width] by token, to [R, that width]: one row for each token with an expert here.
  [[nodiscard]] virtual Tensor dispatch(const Tensor& by_token) const = 0;

  // The reverse. Rows that came from one token are added up.
  [[nodiscard]] virtual Tensor combine(const Tensor& by_row) const = 0;

  // [R, k] int32: local expert numbers, or -1 for a choice that is served elsewhere.
  [[nodiscard]] const Tensor& experts() const { return experts_; }
  [[nodiscard]] int64_t assignments() const { return assignments_; }

 private:
  Tensor experts_;
  int64_t assignments_;
};

class Dispatcher {
 public:
  virtual ~Dispatcher() = default;

  // `experts` is [N, k] int32, in global numbers. N may be zero.
  [[nodiscard]] virtual std::unique_ptr<Route> plan(const Tensor& experts) const = 0;
};

// For a process that holds every expert: nothing moves.
class LocalDispatcher final : public Dispatcher {
 public:
  [[nodiscard]] std::unique_ptr<Route> plan(const Tensor& experts) const override {
    return std::make_unique<InPlace>(experts, experts.numel());
  }

 private:
  struct InPlace final : Route {
    using Route::Route;
    [[nodiscard]] Tensor dispatch(const Tensor& by_token) const override { return by_token; }
    [[nodiscard]] Tensor combine(const Tensor& by_row) const override { return by_row; }
  };
};

}  // namespace conclave
