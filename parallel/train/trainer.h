#pragma once

#include <future>

#include "core/formats/checkpoint.h"
#include "parallel/state/parameter_store.h"
#include "parallel/train/sharded_model.h"

namespace conclave {

// Over all ranks, for one step.
struct StepMetrics {
  double loss;  // cross-entropy alone, before the update
  double balance_loss;
  double z_loss;
  double grad_norm;  // before clipping
  double lr;
  std::vector<std::vector<int64_t>> expert_tokens;
  std::vector<double> router_entropy;  // by layer
  double dropped_share;
};

// Updates left out for a loss or gradient that was not finite, since this process started.
struct Skips {
  int64_t total = 0;
  int64_t in_a_row = 0;  // up to the last step
};

// Writes context_length + 1 tokens for each of `count` sequences, from place `first` in the data.
using TokenReader = std::function<void(int64_t first, int64_t count, int32_t* out)>;

// Takes training steps. Every method that changes or reads the state is collective.
class Trainer {
 public:
  // Keeps references to the mesh and the device. Follow it with `start_from` or `resume_from`.
  Trainer(const Config& config, const Mesh& mesh, const Device& device, TokenReader data);

  void start_from(const TensorSource& weights);
  void resume_from(const Checkpoint& checkpoint);

  // Queues one step on the device.
  void step();

  // The two halves of `step`. Between them the optimizer's shards hold the raw gradients.
  void compute_gradients();
  void apply_gradients();

  // A step leaves its new weights for the next one to fetch. This fetches them now.
  void gather_weights() { optimizer_.gather_weights(); }

  [[nodiscard]] Evaluation evaluate(const Sequences& data);

  // Moves experts to even out the load of the last step, if that is worthwhile, and says so.
  bool rebalance();

  // These wait for the device.
  [[nodiscard]] StepMetrics metrics() const;  // of the last step
  [[nodiscard]] Skips skips() const;

  // This rank's weights, gradients and optimizer state.
  [[nodiscard]] int64_t state_bytes() const;

  [[nodiscard]] const Progress& progress() const { return progress_; }
  [[nodiscard]] const ShardedModel& model() const { return model_; }
  [[nodiscard]] const ShardedOptimizer& optimizer() const { return optimizer_; }

 private:
  [[nodiscard]] Tensor read_tokens(int64_t first_sequence) const;
  void upload_inputs();
  void run_micro_batches();
  void update_router_state(const Tensor& applies) const;
  void place_experts(const std::vector<Placement>& placements);

  Config config_;
  const Mesh& mesh_;
  const Device& device_;
  TokenReader data_;
  ShardedModel model_;
  ShardedOptimizer optimizer_;
  std::vector<MicroBatch> share_;
  Progress progress_;
  std::function<void()> recorded_step_;  // with train.cuda_graph, from the second step on

  // On the device, at fixed addresses: all that changes from one step to the next.
  Tensor tokens_;  // [this rank's sequences, T + 1]
  Tensor step_key_;
  Tensor adamw_step_;
  Tensor grad_norm_;
  Tensor skips_;  // [2]: as in Skips
  Totals totals_;

  std::future<Tensor> next_tokens_;  // read during the step before; last, since it uses the rest
};

}  // namespace conclave
