#pragma once

#include "core/model/layers/rms_norm.h"
#include "core/model/lora/token_rows.h"
#include "core/model/objectives/objective.h"
#include "core/model/spec.h"
#include "core/model/totals.h"

namespace conclave {

// The final norm, the output projection and the loss. In training its work is three steps, so that
// another stage can do the second for some of the targets.
class HeadLayer {
 public:
  HeadLayer(const ModelSpec& spec, const LayerContext& context, const ModelPart& part);

  // Consecutive targets of a batch: what the projection takes for them, and what it gives.
  struct Targets {
    int64_t first = 0;
    Tensor x;        // [M, D]
    Tensor weights;  // as in Weighting
    HeadResult result;
    std::optional<Divergence> divergence;
  };

  struct Saved {
    NormOutput normed;
    Targets lent;  // the batch's first `lent_targets`
    Targets kept;
  };

  // How many of a batch's targets the first stage takes. `index` is the micro-batch's.
  [[nodiscard]] int64_t lent_targets(const Batch& batch, int64_t index) const;

  [[nodiscard]] Saved start(const ResidualStream& stream, const Batch& batch, int64_t lent,
                            const Objective& objective, const Totals& totals) const;
  // Both passes of the projection.
  void run(Targets& targets, const Batch& batch) const;
  // Returns the gradient of the stream's branch, and creates that of its residual.
  [[nodiscard]] Tensor finish(const Saved& saved, const Batch& batch, const Totals& totals,
                              Tensor& d_residual) const;

  // In place of all three, where no gradient is wanted. A batch with targets needs `totals`.
  void infer(const ResidualStream& stream, const Batch& batch, const Totals* totals) const;

 private:
  // The rows of `x` whose tokens have a target.
  [[nodiscard]] Tensor with_targets(const Tensor& x, const Batch& batch) const;
  // The kernel on each block of tokens by itself. Without weights it gives only the losses.
  [[nodiscard]] HeadResult project(const Targets& targets, const Batch& batch) const;
  [[nodiscard]] Weighting weigh(const Tensor& x, const Batch& batch,
                                const Objective& objective) const;

  // Dividing the norm's weight by this divides the logits.
  [[nodiscard]] double divisor(const Batch& batch) const {
    return logits_divisor_ * batch.temperature;
  }
  [[nodiscard]] float cap(const Batch& batch) const { return logit_cap_ / batch.temperature; }

  const Kernels& kernels_;
  int64_t vocabulary_;
  double logits_divisor_;
  float logit_cap_;
  double lent_share_;
  RmsNorm norm_;  // these two are undefined in a part that has no use for them
  TokenMatrix matrix_;
};

}  // namespace conclave
