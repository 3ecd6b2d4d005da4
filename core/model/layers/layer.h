#pragma once

// The two kinds of layer in a block. A layer keeps references to its weights, and no state of any
// micro-batch: the caller keeps what a forward pass saves. Backward passes add to the weights'
// gradients, and return the gradient of the input. Activations are [N, D], in the compute type.

#include "core/config.h"
#include "core/kernels/kernels.h"
#include "core/model/batch.h"
#include "core/model/layers/dispatcher.h"
#include "core/model/parameters.h"

namespace conclave {

// What layers are built from. All that it refers to must outlive them.
struct LayerContext {
  const Parameters& parameters;
  const Kernels& kernels;
  const std::vector<SharedDispatcher>& dispatchers;  // by layer; replaced when experts move
  bool repeatable = false;  // whether kernels must give the same bits in every run, even if slower
  LoraConfig lora;
};

class AttentionLayer {
 public:
  virtual ~AttentionLayer() = default;

  [[nodiscard]] virtual Tensor forward(const Tensor& x, const Batch& batch,
                                       std::vector<Tensor>& saved) const = 0;
  [[nodiscard]] virtual Tensor backward(const Tensor& d_y, const Tensor& x, const Batch& batch,
                                        const std::vector<Tensor>& saved) const = 0;

  // Continues one sequence whose first `position` tokens are in `cache`, which starts out empty.
  [[nodiscard]] virtual Tensor decode(const Tensor& x, int64_t position,
                                      std::vector<Tensor>& cache) const = 0;

  // Tries the kernel's back ends on a micro-batch of this size, and names the one that it will use.
  [[nodiscard]] virtual std::string choose_back_end(int64_t tokens, bool is_ragged) const = 0;
};

// Each pass is cut wherever tokens are exchanged between ranks, so that the caller can compute
// something else meanwhile. A layer with no exchange keeps the empty defaults.
class FeedForwardLayer {
 public:
  virtual ~FeedForwardLayer() = default;

  // One micro-batch's state in the layer, from `start` to `finish_backward`.
  struct Saved {
    Tensor input;
    std::vector<Tensor> activations;  // that the experts' kernel has saved
    // The output of a dense layer or of shared experts, and later the gradient of their input.
    ExpertOutput shared;

    // The rest is for an MoE layer.
    Tensor logits;
    Routing routing;
    Tensor kept;          // with a capacity: `routing.experts`, with -1 for each dropped choice
    Tensor shared_gates;  // [N, 1] fp32, if the shared experts have a gate
    std::unique_ptr<DispatchHandle> handle;
    ExpertBatch received;  // the tokens that this rank's experts ran on
    // The four exchanges, while each is in flight.
    PendingBatch dispatched;
    PendingTensor output;
    PendingTensor d_output;
    PendingGradients gradients;
  };

  // The forward pass. An MoE layer routes in `start`, starts the dispatch in `dispatch`, waits for
  // it and starts the combine in `run_experts`, and waits for that in `finish`.
  virtual void start(const Tensor& x, const Batch& batch, Saved& saved) const = 0;
  virtual void dispatch(Saved& /*saved*/) const {}
  virtual void run_experts(Saved& /*saved*/) const {}
  [[nodiscard]] virtual Tensor finish(Saved& saved) const = 0;

  // The backward pass follows `finish`. It may also follow `dispatch`, for recomputation: it then
  // runs the rest of the forward pass itself, as far as it needs to.
  virtual void start_backward(const Tensor& d_y, Saved& saved) const = 0;
  virtual void run_experts_backward(Saved& /*saved*/) const {}
  [[nodiscard]] virtual Tensor finish_backward(const Batch& batch, Saved& saved) const = 0;

  // Whether the host has to wait for the device, in a micro-batch of this size.
  [[nodiscard]] virtual HostWait host_wait(int64_t /*tokens*/) const { return HostWait::none; }

  // Each whole pass, with nothing in between its parts.
  [[nodiscard]] Tensor forward(const Tensor& x, const Batch& batch, Saved& saved) const {
    start(x, batch, saved);
    dispatch(saved);
    run_experts(saved);
    return finish(saved);
  }

  [[nodiscard]] Tensor backward(const Tensor& d_y, const Batch& batch, Saved& saved) const {
    start_backward(d_y, saved);
    run_experts_backward(saved);
    return finish_backward(batch, saved);
  }
};

}  // namespace conclave
