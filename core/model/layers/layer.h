#pragma once

// What all layers have in common. A layer keeps references to its weights, and no state of any
// micro-batch: the caller keeps what a forward pass saves. Backward passes add to the weights'
// gradients, and return the gradient of the input. Activations are [N, D], in the compute type.

#include "core/config.h"
#include "core/kernels/kernels.h"
#include "core/model/batch.h"
#include "core/model/layers/dispatcher.h"
#include "core/model/parameters.h"

namespace conclave {

class RopeTables;

// What layers are built from. All that it refers to must outlive them.
struct LayerContext {
  const Parameters& parameters;
  const Kernels& kernels;
  const std::vector<SharedDispatcher>& dispatchers;  // by layer; replaced when experts move
  bool repeatable = false;  // whether kernels must give the same bits in every run, even if slower
  std::shared_ptr<RopeTables> rope;           // a Transformer sets it, for all its layers
  const Parameters* expert_copies = nullptr;  // the spare slots of each layer, if there are any
  int64_t context_shares = 1;                 // that a micro-batch for training is cut into
  int64_t ordinal = 0;                        // of a mixer, among the model's that are like it

  // Whether generation must give the bits of training.
  [[nodiscard]] bool generates_exactly() const {
    return repeatable && parameters.device().is_cpu();
  }
};

}  // namespace conclave
