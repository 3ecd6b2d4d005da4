#pragma once

#include <map>

#include "core/model/spec.h"
#include "parallel/experts/all_to_all_dispatcher.h"

namespace conclave {

// Which ranks serve each layer's experts: their owners, and during a training step the copies in
// other ranks' spare slots too. It owns the dispatchers and those slots.
class ExpertServers {
 public:
  // `blocks` is as in DispatchOptions. `parameters`, and the runtime, must outlive it.
  ExpertServers(const ModelSpec& spec, const ModelPart& part, const Parameters& parameters,
                const Runtime& runtime, CopyRules rules, int64_t blocks);

  [[nodiscard]] const std::vector<SharedDispatcher>& dispatchers() const { return dispatchers_; }
  // Null if there are no spare slots. A layer's take no memory until it first has a copy.
  [[nodiscard]] const Parameters* slots() const { return slots_.get(); }

  // By layer, for all stages.
  [[nodiscard]] const std::vector<Placement>& placements() const { return placements_; }
  // Once the layer's experts have moved.
  void place(int64_t layer, const Placement& placement);

  // Around each training step. The second chooses the next step's copies from this one's load.
  void begin_step();
  void end_step();

  // A layer's copies in a step, in this order. They are collective over the expert group. Between
  // the first and the last its dispatcher uses the copies.
  void lend(int64_t layer);
  void finish_lending(int64_t layer);
  void return_gradients(int64_t layer);
  void finish_returning(int64_t layer);

  // The rows of the group's busiest rank over the mean, in the last step's worst layer.
  [[nodiscard]] double imbalance() const { return imbalance_; }

  // Those that the next step will use, by layer. Layers of other stages are ignored.
  [[nodiscard]] std::map<int64_t, Copies> copies() const;
  void restore(const std::map<int64_t, Copies>& copies);

 private:
  struct Layer {
    std::shared_ptr<LayerLoad> load;
    std::vector<int64_t> last_load;  // by expert, in one pass
    std::vector<std::string> names;  // of its experts' parameters
    Copies copies;
    Copies filled;  // those whose frozen weights are in their slots
    SharedDispatcher to_owners;
    SharedDispatcher to_all;
    Pending transfer;
    std::vector<std::pair<Tensor, Tensor>> returned;  // an own gradient, and what to add to it
  };

  void use_copies(int64_t number, Copies copies);

  const Parameters& parameters_;
  const Runtime& runtime_;
  CopyRules rules_;
  int64_t blocks_;
  std::vector<Placement> placements_;
  std::vector<SharedDispatcher> dispatchers_;
  std::unique_ptr<Parameters> slots_;
  std::map<int64_t, Layer> layers_;  // this stage's that have experts
  double imbalance_ = 1;
};

}  // namespace conclave
