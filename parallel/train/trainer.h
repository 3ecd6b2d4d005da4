#pragma once

#include "core/formats/checkpoint.h"
#include "core/model/layers/load_control.h"
#include "parallel/state/parameter_store.h"
#include "parallel/train/batch_loader.h"
#include "parallel/train/guides.h"
#include "parallel/train/schedule.h"
#include "parallel/train/sharded_model.h"

namespace conclave {

// The results of one step, over all ranks.
struct StepMetrics {
  double loss;  // before the update, and without the routers' losses
  std::map<std::string, double> of_objective;
  double balance_loss;
  double z_loss;
  double grad_norm;  // before clipping
  double lr;
  std::vector<std::vector<int64_t>> expert_tokens;  // this and the next are by MoE layer
  std::vector<double> router_entropy;
  double rank_imbalance;  // as in ExpertServers, in the worst expert group
  double dropped_share;
  TokenCounts tokens;
};

// The updates that were skipped since this process started, for a loss or gradient that was not
// finite.
struct Skips {
  int64_t total = 0;
  int64_t in_a_row = 0;  // up to the last step
};

// Takes training steps. All methods but the plain accessors and `skips` are collective.
class Trainer {
 public:
  // `data`, and the runtime's device and mesh, must outlive it. Call `start_from` or `resume_from`
  // before anything else.
  Trainer(const Config& config, const Runtime& runtime, const BatchSource& data);

  void start_from(const TensorSource& weights);
  void resume_from(const Checkpoint& checkpoint);
  // A checkpoint has no frozen weights, so this follows `resume_from`.
  void load_frozen(const TensorSource& weights) const { model_.parameters().load_frozen(weights); }

  void follow(const Guides& guides) { guides_ = guides; }

  // Queues one step on the device. step.cpp has it. An objective that trains on the model's own
  // completions needs those of the next rows of the data.
  void step(const Rollouts* rollouts = nullptr);

  // The two halves of `step`. Between them the store's shards hold the raw gradients.
  void compute_gradients(const Rollouts* rollouts = nullptr);
  void apply_gradients();

  // After a step most weights are gathered only when the next one needs them. This gathers all, as
  // an evaluation of the model needs.
  void gather_weights() { store_.gather(); }

  // Moves experts between ranks to even out the last step's load, if that gains enough. Returns
  // whether any moved.
  bool rebalance();

  // This rank's copies of experts for the next step, as a Manifest lists them.
  [[nodiscard]] std::vector<int64_t> list_copies() const;

  // These two wait for the device.
  [[nodiscard]] StepMetrics metrics() const;  // of the last step
  [[nodiscard]] Skips skips() const;

  [[nodiscard]] const Progress& progress() const { return progress_; }
  [[nodiscard]] const ShardedModel& model() const { return model_; }
  [[nodiscard]] const Guides& guides() const { return guides_; }
  [[nodiscard]] const ParameterStore& store() const { return store_; }

 private:
  void begin_step(const Rollouts* rollouts);
  void forward_and_backward();
  void update_routers(const Tensor& applies) const;
  void run_on_device(const std::function<void()>& work);
  void place_experts(const std::vector<Placement>& placements);
  void restore_copies(const std::vector<int64_t>& listed);

  Config config_;
  const Mesh& mesh_;
  ShardedModel model_;
  std::unique_ptr<const Objective> objective_;
  ShardedOptimizer optimizer_;
  ParameterStore store_;
  BatchLoader loader_;
  Guides guides_;
  std::vector<Action> schedule_;
  std::map<int64_t, RouterState> routers_;  // by layer, for the routers that have any state
  Progress progress_;
  std::function<void()> recorded_step_;  // with train.cuda_graph, from the second step on

  // A step's results are at fixed addresses on the device, like its inputs.
  Totals totals_;
  Tensor grad_norm_;
  Tensor skips_;  // [2] int64: as in Skips
};

}  // namespace conclave
