#pragma once

#include "core/model/layers/layer.h"
#include "core/model/sequence_state.h"

namespace conclave {

// The layer of a block in which tokens see those before them, such as attention. mixer_kinds.h
// lists the kinds.
class Mixer {
 public:
  virtual ~Mixer() = default;

  // No token may see another sequence or document of the batch.
  [[nodiscard]] virtual Tensor forward(const Tensor& x, const Batch& batch,
                                       std::vector<Tensor>& saved) const = 0;
  [[nodiscard]] virtual Tensor backward(const Tensor& d_y, const Tensor& x, const Batch& batch,
                                        const std::vector<Tensor>& saved,
                                        DeferredProducts* later) const = 0;

  // Whether both passes take a Batch with a `share`, even an empty one.
  [[nodiscard]] virtual bool takes_shares() const { return false; }

  // The state of a sequence that has no tokens yet.
  [[nodiscard]] virtual std::unique_ptr<MixerState> new_state() const = 0;
  // The forward pass on a batch that continues sequences. It adds the tokens to their states.
  [[nodiscard]] virtual Tensor extend(const Tensor& x, const Batch& batch,
                                      std::span<const MixerRun> runs) const = 0;

  // A mixer whose kernel has several back ends tries them on a micro-batch of this size, and names
  // the one that it will use.
  [[nodiscard]] virtual std::string choose_back_end(int64_t /*tokens*/, bool /*is_ragged*/) const {
    return {};
  }
};

}  // namespace conclave
