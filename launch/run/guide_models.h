#pragma once

#include <list>

#include "launch/run/run_setup.h"
#include "parallel/train/trainer.h"

namespace conclave {

// Owns what a run's objective compares its model with: a teacher, or the model that it began as.
class GuideModels {
 public:
  // Collective. Finds the weights, and loads none. `job` and `setup` must outlive it.
  GuideModels(const Job& job, const RunSetup& setup);

  // Collective over the runtime's mesh, which must outlive it. Loads any second model, for a
  // trainer with this runtime. `hosts` is as for a Mesh.
  Guides load(const Runtime& runtime, const JobShape& shape, const std::vector<int>& hosts);

  // Collective. For DPO without adapters, finds the reference's likelihood of every pair that the
  // run will read, and keeps them in its folder. If any was not there yet, this first gives the
  // trainer the weights that the run began with, and returns true. It leaves off once `goes_on`
  // says no, and the same command continues from there.
  bool fill_table(
      Trainer& trainer, int64_t last_step,
      const std::function<bool()>& goes_on = [] { return true; });

 private:
  [[nodiscard]] bool has_table() const;
  // Collective.
  [[nodiscard]] std::shared_ptr<const TensorSource> first_weights() const;
  // Stands for the start's weights and all settings.
  [[nodiscard]] std::string table_owner() const;
  void read_table();
  void write_table() const;

  const Job& job_;
  const RunSetup& setup_;
  std::shared_ptr<const TensorSource> of_reference_;
  std::list<Mesh> meshes_;
  std::list<ShardedModel> models_;
  ReferenceTable table_;
};

}  // namespace conclave
