#pragma once

#include "core/model/transformer.h"
#include "parallel/experts/expert_servers.h"
#include "parallel/state/gathered_units.h"
#include "parallel/train/context_group.h"
#include "parallel/train/schedule.h"

namespace conclave {

// One rank's part of the model: its stage's dense weights, and its own experts of that stage. Every
// command and the library assemble their model here. The weights start at zero.
class ShardedModel {
 public:
  enum class Use : std::uint8_t { training, ragged_training, inference };

  ShardedModel(const Config& config, const Runtime& runtime, Use use);
  ShardedModel(const ShardedModel&) = delete;
  ShardedModel& operator=(const ShardedModel&) = delete;

  [[nodiscard]] const Config& config() const { return config_; }
  [[nodiscard]] const ModelSpec& spec() const { return spec_; }
  [[nodiscard]] const Runtime& runtime() const { return runtime_; }
  [[nodiscard]] const Parameters& parameters() const { return parameters_; }
  [[nodiscard]] const Transformer& transformer() const { return transformer_; }
  [[nodiscard]] GatheredUnits& gathered() const { return *gathered_; }
  [[nodiscard]] ExpertServers& servers() const { return *servers_; }
  // The layers of each pipeline stage, and of this rank's.
  [[nodiscard]] const std::vector<ModelPart>& stages() const { return stages_; }
  [[nodiscard]] const ModelPart& part() const { return stages_[runtime_.mesh.stage_index]; }
  // Which rank of its expert group holds each expert, by layer, for all stages.
  [[nodiscard]] const std::vector<Placement>& placements() const { return servers_->placements(); }

  // False if the reference kernels were chosen, or stand in for tuned ones that do not start.
  [[nodiscard]] bool is_tuned() const { return runtime_.kernels.name != reference_kernels().name; }
  // The kernels' name, with the code paths that they take in a training step on a GPU.
  [[nodiscard]] const std::string& kernels_description() const { return kernels_description_; }
  // Whether any layer makes the host wait for the device in a micro-batch.
  [[nodiscard]] HostWait host_wait() const;

  // Changes the placements, a layer at a time. `fill` must fill each new bucket of experts.
  using Fill = std::function<void(const Bucket& old, const Bucket& fresh, const Placement& before,
                                  const Placement& after)>;
  void place_experts(const std::vector<Placement>& placements, const Fill& fill);

  [[nodiscard]] std::vector<Action> schedule(int64_t micro_batches, bool is_training) const;

  [[nodiscard]] int64_t micro_batch_tokens() const;
  // What this rank computes of a micro-batch that its context group has.
  [[nodiscard]] Batch share_of(const Batch& whole) const;

  // Zeroed totals that fit this model.
  [[nodiscard]] Totals make_totals(int64_t objective_metrics = 0) const;

 private:
  [[nodiscard]] Storage storage_for(Use use) const;
  [[nodiscard]] std::unique_ptr<ExpertServers> make_servers(Use use) const;
  [[nodiscard]] std::string choose_gpu_paths(bool is_ragged) const;

  Config config_;
  ModelSpec spec_;
  Runtime runtime_;
  std::vector<ModelPart> stages_;
  Parameters parameters_;
  std::unique_ptr<GatheredUnits> gathered_;
  std::unique_ptr<ExpertServers> servers_;
  ContextGroup context_;
  Transformer transformer_;
  std::string kernels_description_;
};

}  // namespace conclave
