#pragma once

#include "core/model/layers/attention/cached_pages.h"
#include "core/model/layers/attention/heads_spec.h"
#include "core/model/layers/attention/rope_table.h"
#include "core/model/layers/head_split.h"
#include "core/model/layers/mixer.h"
#include "core/model/layers/projection.h"
#include "core/model/layers/rms_norm.h"

namespace conclave {

// RoPE, causal attention and the output projection. A derived class makes the queries, keys and
// values.
class HeadsLayer : public Mixer {
 public:
  [[nodiscard]] Tensor forward(const Tensor& x, const Batch& batch,
                               std::vector<Tensor>& saved) const final;
  [[nodiscard]] Tensor backward(const Tensor& d_y, const Tensor& x, const Batch& batch,
                                const std::vector<Tensor>& saved,
                                DeferredProducts* later) const final;
  [[nodiscard]] bool takes_shares() const final { return true; }
  [[nodiscard]] std::unique_ptr<MixerState> new_state() const override;
  [[nodiscard]] Tensor extend(const Tensor& x, const Batch& batch,
                              std::span<const MixerRun> runs) const final;
  [[nodiscard]] std::string choose_back_end(int64_t tokens, bool is_ragged) const final;

 protected:
  // `prefix` begins the names of its parameters.
  HeadsLayer(const HeadsSpec& spec, const std::string& prefix, const LayerContext& context);

  // What the backward pass of `project` needs. The first is the result, [N, qkv_width()].
  // With a gate, the last is its logits, [N, H·value_dim]; `project_backward` gets their gradient
  // in their place.
  using Projected = std::array<Tensor, 5>;
  [[nodiscard]] virtual Projected project(const Tensor& x) const = 0;
  // Returns the gradient of x, and may overwrite `d_qkv`.
  [[nodiscard]] virtual Tensor project_backward(const Tensor& d_qkv, const Tensor& x,
                                                const Projected& saved,
                                                DeferredProducts* later) const = 0;

  // If not, `project_backward` does not get the first of Projected.
  [[nodiscard]] virtual bool backward_reads_result() const { return false; }
  [[nodiscard]] virtual AttentionSpec kernel_spec(int64_t length) const;

  // For generation: adds the new tokens to their caches, and then attends to those.
  [[nodiscard]] virtual KeyValueCache remember(const Projected& projected,
                                               const AttentionSpec& spec, const Batch& batch,
                                               std::span<const MixerRun> runs) const;
  [[nodiscard]] virtual Tensor recall(const Tensor& qkv, const AttentionSpec& spec,
                                      const KeyValueCache& cache, MixerState& any_state) const;

  [[nodiscard]] const Kernels& kernels() const { return kernels_; }

 private:
  [[nodiscard]] AttentionSpec spec_for(const Batch& batch) const;
  [[nodiscard]] Tensor gated(const Tensor& attended, const Projected& projected) const;

  HeadsSpec spec_;
  const Kernels& kernels_;
  at::TensorOptions activations_;
  bool repeatable_;
  int64_t context_shares_;
  HeadSplit split_;
  std::shared_ptr<RopeTables> rope_;
  const Weight& sinks_;
  Projection output_;
};

}  // namespace conclave
