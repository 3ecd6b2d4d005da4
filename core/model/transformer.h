#pragma once

#include "core/model/block.h"
#include "core/model/head_layer.h"

namespace conclave {

// The products for one block's weight gradients that a backward pass has put off.
struct DeferredGradients {
  DeferredProducts of_feed_forward;
  DeferredProducts of_mixer;
};

// One micro-batch's activations, from its embedding to the end of its backward pass.
struct MicroBatchState {
  Batch batch;
  ResidualStream stream;  // in the forward pass: the input of the next block, or of the head
  // In the backward pass: the gradients of the stream that leaves the next block to run.
  Tensor d_branch;
  Tensor d_residual;
  std::vector<Block::Saved> saved;           // by layer
  std::vector<ResidualStream> block_inputs;  // by layer, for recomputation
  std::vector<DeferredGradients> deferred;   // by layer; empty if the schedule puts nothing off
  HeadLayer::Saved head;
};

// Embeddings, blocks, a final norm and the head. The backward pass is written out, not recorded by
// autograd, so every exchange between ranks is started by the calling thread, in the caller's
// order.
class Transformer {
 public:
  // Of one `part` of the model, only the pieces of training that belong to it may be called.
  Transformer(const ModelSpec& spec, LayerContext context, const ModelPart& part);

  // The passes, in pieces that a schedule puts in order. They are cut wherever an all-to-all is in
  // flight, so that another micro-batch can compute meanwhile. For one micro-batch the order is:
  //   embed; for each layer: start, dispatch, run_experts, finish; head_and_loss;
  //   for each layer in reverse: start_backward, run_experts_backward, finish_backward;
  //   embed_backward.
  // That adds the gradients of the objective, and of the routers' losses.
  void embed(MicroBatchState& state) const;
  void start(int64_t layer, MicroBatchState& state,
             const Totals* totals) const;                         // mixer and router
  void dispatch(int64_t layer, MicroBatchState& state) const;     // tokens leave for their experts
  void run_experts(int64_t layer, MicroBatchState& state) const;  // and the results start back
  void finish(int64_t layer, MicroBatchState& state) const;       // waits for those
  // Both passes of the head.
  void head_and_loss(MicroBatchState& state, const Objective& objective,
                     const Totals& totals) const;
  void start_backward(int64_t layer, MicroBatchState& state) const;
  void run_experts_backward(int64_t layer, MicroBatchState& state) const;
  void finish_backward(int64_t layer, MicroBatchState& state) const;
  void embed_backward(MicroBatchState& state) const;

  // Runs what the layer's backward pass has put off.
  static void add_weight_gradients(int64_t layer, MicroBatchState& state);

  // Activation checkpointing adds three pieces to a layer: `save_input` before its `start`,
  // `drop_activations` after its `finish`, and `recompute` before its `start_backward`.
  static void save_input(int64_t layer, MicroBatchState& state);
  static void drop_activations(int64_t layer, MicroBatchState& state);
  void recompute(int64_t layer, MicroBatchState& state) const;

  // In a part without the embeddings, this takes the place of `embed`. The caller then fills in the
  // stream's tensors, which are those that the part before has left.
  void expect_stream(MicroBatchState& state) const;
  // In place of `head_and_loss`, where no gradient is wanted. A batch with targets needs `totals`.
  void head_alone(MicroBatchState& state, const Totals* totals) const;

  // For Batch::continued: a sequence that has no tokens yet.
  [[nodiscard]] SequenceState new_sequence() const;

  // If two stages share the head, its three steps take the place of `head_and_loss`.
  [[nodiscard]] const HeadLayer& head() const { return head_; }
  void start_head(MicroBatchState& state, int64_t lent, const Objective& objective,
                  const Totals& totals) const;
  void run_head(MicroBatchState& state) const;
  void finish_head(MicroBatchState& state, const Totals& totals) const;

  [[nodiscard]] const Block& block(int64_t layer) const {
    return blocks_[layer - part_.first_layer];
  }

 private:
  // The embeddings, [N, D].
  [[nodiscard]] Tensor look_up(const Batch& batch) const;

  const Kernels& kernels_;
  ModelPart part_;
  double dropout_;
  float embedding_multiplier_;
  float residual_multiplier_;
  at::ScalarType compute_type_;
  TokenMatrix token_embedding_;  // these two are undefined in a part that has no use for them
  const Weight& position_embedding_;
  HeadLayer head_;
  std::vector<Block> blocks_;
};

}  // namespace conclave
