#pragma once

#include <functional>
#include <memory>

#include "core/kernels/ops/experts.h"

namespace conclave {

// Rows that are on their way. Calling it, once, waits for them.
using PendingTensor = std::function<Tensor()>;

// What reaches this process: R rows, one for each token with an expert here.
struct ReceivedTokens {
  Tensor experts;       // [R, k] int32: local numbers, or -1 for a choice that is served elsewhere
  int64_t assignments;  // entries that are not -1
  std::vector<BatchPart> parts;  // as in ExpertBatch
};

// How one micro-batch's tokens reach their experts in one layer. `dispatch` and `combine` are each
// other's backward pass. Whoever shares the experts must make the same calls in the same order.
class DispatchHandle {
 public:
  virtual ~DispatchHandle() = default;

  // [N, any width] by token, to [R, that width]. The route must outlive the arrival.
  [[nodiscard]] virtual PendingTensor dispatch(const Tensor& by_token) = 0;

  // The reverse. Rows that came from one token are added up.
  [[nodiscard]] virtual PendingTensor combine(const Tensor& by_row) = 0;

  // The same for the experts' results, which have a row for each assignment if there are parts.
  [[nodiscard]] virtual PendingTensor combine_results(const Tensor& results) {
    return combine(results);
  }

  // After a dispatch. The first call waits for it.
  [[nodiscard]] virtual const ReceivedTokens& received() = 0;
};

// One layer's.
class Dispatcher {
 public:
  virtual ~Dispatcher() = default;

  // `experts` is [N, k] int32, in global numbers. N may be zero. If `has_drops`, some may be -1.
  [[nodiscard]] virtual std::unique_ptr<DispatchHandle> plan(const Tensor& experts,
                                                             bool has_drops) const = 0;
};

using SharedDispatcher = std::shared_ptr<const Dispatcher>;

// For a process that holds every expert: nothing moves.
class LocalDispatcher final : public Dispatcher {
 public:
  [[nodiscard]] std::unique_ptr<DispatchHandle> plan(const Tensor& experts,
                                                     bool has_drops) const override {
    // Counting waits for the device.
    return std::make_unique<InPlace>(
        experts, has_drops ? experts.ge(0).sum().item<int64_t>() : experts.numel());
  }

 private:
  class InPlace final : public DispatchHandle {
   public:
    InPlace(const Tensor& experts, int64_t assignments) : received_{experts, assignments} {}

    PendingTensor dispatch(const Tensor& by_token) override {
      return [by_token] { return by_token; };
    }
    PendingTensor combine(const Tensor& by_row) override { return dispatch(by_row); }
    const ReceivedTokens& received() override { return received_; }

   private:
    ReceivedTokens received_;
  };
};

}  // namespace conclave
