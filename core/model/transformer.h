#pragma once

#include "core/model/block.h"

namespace conclave {

// Sums over micro-batches. They are views of one fp64 tensor, so one all-reduce covers them.
struct Totals {
  Totals(int64_t layers, int64_t experts, at::Device device);

  Tensor all;
  Tensor cross_entropy;  // scalar, summed over tokens
  Tensor dropped;        // scalar: choices past their expert's capacity
  Tensor router_losses;  // [layers, 3]: as in Routing
  Tensor expert_tokens;  // [layers, E]
};

struct TrainingBatch {
  Tensor tokens;
  Pass pass;
};

// Called with units of the catalogue, so that their parameters can travel while others compute.
struct UnitHooks {
  std::function<void(int64_t)> needs_weights = [](int64_t) {};  // of all units up to this one
  std::function<void(int64_t)> has_gradients = [](int64_t) {};  // of all from this one on
};

// The forward and backward passes are written out, not recorded by autograd, so every exchange
// between processes is made by the calling thread, in an order that can be read here.
// `tokens` is always [sequences, T + 1] int32: inputs, and one step later their targets.
// A call with no sequences serves the experts that this process holds.
class Transformer {
 public:
  // Keeps references to the kernels, and views of the parameters. Each layer has a dispatcher.
  Transformer(const Config& config, const Parameters& parameters, const Kernels& kernels,
              const std::vector<SharedDispatcher>& dispatchers);

  // Adds the gradient of `loss_scale` × the summed cross-entropy, and of the router losses.
  // The batches take turns, so that one computes while the others' tokens travel. At most
  // two batches' worth of activations is kept.
  void train(std::span<const TrainingBatch> batches, float loss_scale, const Totals& totals,
             const UnitHooks& hooks = {}) const;

  void evaluate(const Tensor& tokens, const Totals& totals) const;

  // Every position's logits, [sequences · T, V], for `inputs` [sequences, T].
  [[nodiscard]] Tensor logits(const Tensor& inputs) const;

  struct Cache {
    int64_t length = 0;
    std::vector<KeyValueCache> layers;
  };

  // Appends `tokens` [count] to the cached sequence, and returns the next token's logits [V].
  [[nodiscard]] Tensor decode(const Tensor& tokens, Cache& cache) const;

 private:
  struct MicroBatchState;

  void enter(int64_t layer, const ResidualStream& input, const Totals& totals,
             MicroBatchState& trip) const;
  // Leaving a block enters the next, or turns back at the head.
  void leave(int64_t layer, float loss_scale, const Totals& totals, MicroBatchState& trip) const;
  void leave_backward(int64_t layer, MicroBatchState& trip) const;
  [[nodiscard]] Tensor head_and_loss(ResidualStream stream, float loss_scale, const Totals& totals,
                                     MicroBatchState& trip) const;
  void enter_backward(int64_t layer, const Tensor& d_branch, MicroBatchState& trip) const;

  // What the head sees, without noise or dropout.
  [[nodiscard]] Tensor infer(const Tensor& inputs, const Totals* totals) const;

  // `inputs` is [sequences, T], starting at `position`.
  [[nodiscard]] Tensor embed(const Tensor& inputs, int64_t position) const;
  void embed_backward(const Tensor& d_embedded, const Tensor& inputs) const;

  const Kernels& kernels_;
  double dropout_;
  float eps_;
  bool recompute_;
  Weight token_embedding_;
  Weight position_embedding_;
  Weight final_norm_;
  Weight head_;
  std::vector<Block> blocks_;
};

}  // namespace conclave
