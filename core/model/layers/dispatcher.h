#pragma once

// How tokens reach their experts. "Dispatch" sends each token to the ranks that hold its experts,
// and "combine" returns the results and adds them up. The model sees no ranks, only this interface.

#include <functional>
#include <memory>

#include "core/kernels/ops/experts.h"

namespace conclave {

// The result of an exchange that has been started. Call it once, to wait for the tensor.
using PendingTensor = std::function<Tensor()>;

// Describes the R rows that a dispatch brings to this rank: one for each token with an expert here.
struct ReceivedTokens {
  Tensor experts;       // [R, k] int32: local expert numbers, or -1 for an expert on another rank
  int64_t assignments;  // the entries of `experts` that are not -1
  std::vector<BatchPart> parts;  // as in ExpertBatch
};

// The exchanges of one micro-batch in one layer. `dispatch` and `combine` are each other's backward
// pass. All ranks of the expert group must make the same calls in the same order, and the handle
// must outlive what it returns.
class DispatchHandle {
 public:
  virtual ~DispatchHandle() = default;

  // Sends this rank's tokens, [N, any width], and receives [R, that width].
  [[nodiscard]] virtual PendingTensor dispatch(const Tensor& by_token) = 0;

  // Sends [R, any width] back, and gives each of the N tokens the sum of its rows.
  [[nodiscard]] virtual PendingTensor combine(const Tensor& by_row) = 0;

  // Combines what the experts' kernel returned, which has a row per assignment if there are parts.
  [[nodiscard]] virtual PendingTensor combine_results(const Tensor& results) {
    return combine(results);
  }

  // Valid after a dispatch. The first call waits for the exchange of the expert numbers.
  [[nodiscard]] virtual const ReceivedTokens& received() = 0;
};

// Knows which rank holds each expert of one layer.
class Dispatcher {
 public:
  virtual ~Dispatcher() = default;

  // `experts` is [N, k] int32, in global numbers. N may be zero. If `has_drops`, some may be -1.
  [[nodiscard]] virtual std::unique_ptr<DispatchHandle> plan(const Tensor& experts,
                                                             bool has_drops) const = 0;
};

using SharedDispatcher = std::shared_ptr<const Dispatcher>;

// The dispatcher of a rank that holds every expert. It moves nothing.
class LocalDispatcher final : public Dispatcher {
 public:
  [[nodiscard]] std::unique_ptr<DispatchHandle> plan(const Tensor& experts,
                                                     bool has_drops) const override {
    // With drops, the host waits for the device to count the assignments.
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
