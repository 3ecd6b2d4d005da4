#pragma once

// A model's sizes and costs, unit by unit, and their split into pipeline stages.

#include "core/config.h"
#include "core/model/catalogue.h"
#include "core/model/layers/cost.h"

namespace conclave {

// Numbers of parameters, by the way that ranks share them.
struct Tally {
  double matrices = 0;
  double experts = 0;
  double small = 0;  // routers and vectors, which are fp32 and whole on every rank of a stage

  [[nodiscard]] double dense() const { return matrices + small; }
  [[nodiscard]] double total() const { return dense() + experts; }

  Tally& operator+=(const Tally& other) {
    matrices += other.matrices;
    experts += other.experts;
    small += other.small;
    return *this;
  }
};

// What the optimizers keep and do.
struct UpdateLoad {
  Tally state;  // in elements
  Tally whole;  // the parameters that are updated as whole matrices
  Tally flops;  // of that

  UpdateLoad& operator+=(const UpdateLoad& other) {
    state += other.state;
    whole += other.whole;
    flops += other.flops;
    return *this;
  }
};

struct UnitLoad {
  [[nodiscard]] Tally held_bytes(double element) const {
    return {held.matrices * element + quantised_bytes.matrices,
            held.experts * element + quantised_bytes.experts, held.small * 4};
  }

  Tally held;  // but for those that are quantised
  Tally quantised_bytes;
  Tally trained;  // the part that is not frozen
  UpdateLoad update;
  LayerCost cost;
  bool is_moe = false;
};

// Its constructor depends on the `model`, `moe` and `lora` sections and on optimizer.name alone.
struct Workload {
  Workload(const Config& config, bool on_gpu);

  std::vector<UnitLoad> units;  // the embeddings, each block, and the head
  UnitLoad tied;                // tied embeddings, which `units` leaves out
  // If a run has measured them: the choices of each expert, by MoE layer.
  std::vector<std::vector<int64_t>> expert_loads;
};

// Makes the slowest stage as fast as it can be, by the arithmetic of its products and of its
// optimizer step. Earlier stages hold more activations, so they get what is left over. There must
// be no more stages than layers. A head that is too much for one stage is shared with the first.
std::vector<ModelPart> split_into_stages(const Config& config, const Workload& workload,
                                         int64_t stages);

}  // namespace conclave
