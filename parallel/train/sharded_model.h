#pragma once

#include "core/data/tokens/sequences.h"
#include "core/kernels/device.h"
#include "core/model/transformer.h"
#include "parallel/topology/mesh.h"

namespace conclave {

struct Evaluation {
  double loss;     // mean cross-entropy, in nats
  int64_t tokens;  // that were predicted
  std::vector<std::vector<int64_t>> expert_tokens;
};

// One rank's part of the model: all dense weights, and its own experts.
class ShardedModel {
 public:
  enum class Use : std::uint8_t { training, inference };

  // Keeps references to the mesh and the device.
  ShardedModel(const Config& config, const Mesh& mesh, const Device& device, Use use);
  ShardedModel(const ShardedModel&) = delete;
  ShardedModel& operator=(const ShardedModel&) = delete;

  [[nodiscard]] const Kernels& kernels() const { return kernels_; }
  [[nodiscard]] bool is_tuned() const { return kernels_.name != reference_kernels().name; }
  // Their name, with the paths that they take for a training step on a GPU.
  [[nodiscard]] const std::string& kernels_description() const { return kernels_description_; }
  // Of the experts in a micro-batch.
  [[nodiscard]] HostWait host_wait() const;
  [[nodiscard]] const Parameters& parameters() const { return parameters_; }
  [[nodiscard]] const Transformer& transformer() const { return *transformer_; }
  [[nodiscard]] const std::vector<Placement>& placements() const {
    return placements_;
  }  // by layer

  // Takes up other placements, a layer at a time. `fill` is given each new bucket of experts.
  using Fill = std::function<void(const Bucket&, const Placement& before, const Placement& after)>;
  void place_experts(const std::vector<Placement>& placements, const Fill& fill);

  // Collective. Every sequence of one epoch counts once.
  [[nodiscard]] Evaluation evaluate(const Sequences& data) const;

 private:
  void assemble();
  [[nodiscard]] std::string choose_gpu_paths() const;

  Config config_;
  const Mesh& mesh_;
  const Device& device_;
  Kernels kernels_;
  std::vector<Placement> placements_;
  Parameters parameters_;
  std::optional<Transformer> transformer_;
  std::string kernels_description_;
};

// Totals::expert_tokens on the host. It waits for the device.
std::vector<std::vector<int64_t>> read_expert_tokens(const Totals& totals);

}  // namespace conclave
