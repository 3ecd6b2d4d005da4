#pragma once

// How tokens reach their experts. "Dispatch" sends each token to the ranks that hold its experts,
// and "combine" returns the results and adds them up. The model sees no ranks, only this interface.

#include <functional>
#include <memory>

#include "core/kernels/ops/experts.h"

namespace conclave {

// What the router has chosen for a rank's N tokens. N may be zero.
struct Choices {
  Tensor experts;          // [N, k] int32, with global numbers
  Tensor gates;            // [N, k] fp32
  Tensor counts;           // [E] int64; it may be undefined if N is zero
  bool has_drops = false;  // if so, some experts may be -1
};

// The rows that a dispatch brings to a rank, twice: with the choices of its own experts, and with
// those of the copies in its spare slots. Either may have no assignment.
struct Arrivals {
  ExpertBatch own;
  ExpertBatch for_copies{};
};

// The results of exchanges that have been started. Call each once, to wait for it.
using PendingTensor = std::function<Tensor()>;
using PendingBatch = std::function<Arrivals()>;
using PendingGradients = std::function<ExpertGradients()>;

// The exchanges of one micro-batch in one layer. All ranks of the expert group must make the same
// calls in the same order, and the handle must outlive what it returns.
class DispatchHandle {
 public:
  virtual ~DispatchHandle() = default;

  // Sends this rank's tokens, [N, D], with their experts and gates. It receives R rows, one for
  // each token with an expert here. Call it first, and wait for it before waiting for any other.
  [[nodiscard]] virtual PendingBatch dispatch(const Tensor& x) = 0;

  // Sends back what the experts' kernel returned, and gives each of the N tokens the sum of its
  // rows.
  [[nodiscard]] virtual PendingTensor combine(const Tensor& results) = 0;

  // The backward pass of `combine`: from [N, D] to [R, D].
  [[nodiscard]] virtual PendingTensor dispatch_gradient(const Tensor& d_y) = 0;

  // The backward pass of `dispatch`: the gradients of the N tokens and of their gates.
  [[nodiscard]] virtual PendingGradients combine_gradients(const ExpertGradients& gradients) = 0;
};

// Knows which rank holds each expert of one layer. The one for several ranks is in
// parallel/experts/all_to_all_dispatcher.cpp.
class Dispatcher {
 public:
  virtual ~Dispatcher() = default;

  [[nodiscard]] virtual std::unique_ptr<DispatchHandle> plan(const Choices& choices) const = 0;
};

using SharedDispatcher = std::shared_ptr<const Dispatcher>;

// The dispatcher of a rank that holds every expert. It moves nothing.
class LocalDispatcher final : public Dispatcher {
 public:
  [[nodiscard]] std::unique_ptr<DispatchHandle> plan(const Choices& choices) const override {
    const auto& [experts, gates, counts, has_drops] = choices;
    // With drops, the host waits for the device to count the assignments.
    return std::make_unique<InPlace>(ExpertBatch{
        {}, experts, gates, has_drops ? experts.ge(0).sum().item<int64_t>() : experts.numel()});
  }

 private:
  class InPlace final : public DispatchHandle {
   public:
    explicit InPlace(ExpertBatch choices) : choices_(std::move(choices)) {}

    PendingBatch dispatch(const Tensor& x) override {
      return ready(Arrivals{{x, choices_.experts, choices_.gates, choices_.assignments}});
    }
    PendingTensor combine(const Tensor& results) override { return ready(results); }
    PendingTensor dispatch_gradient(const Tensor& d_y) override { return ready(d_y); }
    PendingGradients combine_gradients(const ExpertGradients& gradients) override {
      return ready(gradients);
    }

   private:
    template <class Result>
    static std::function<Result()> ready(const Result& result) {
      return [result] { return Result(result); };
    }

    ExpertBatch choices_;
  };
};

}  // namespace conclave
