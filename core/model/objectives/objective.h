#pragma once

#include <c10/util/FunctionRef.h>

#include "core/config.h"
#include "core/model/batch.h"

namespace conclave {

// What an objective makes of a micro-batch's M targets. All are on the device.
struct Weighting {
  // Minus the derivative of the step's loss by each target's log-probability, in fp32: [M], or a
  // scalar that all share.
  Tensor weights;
  std::vector<Tensor> metrics;  // [M] for each name; the mean over the step's terms is logged
  // If set, the divergence from the batch's teacher takes the place of minus the log-probability.
  std::optional<Divergence> divergence;
};

// What training minimises, beside the routers' losses: any function of the targets'
// log-probabilities whose terms each lie within a micro-batch. objectives.cpp lists them.
class Objective {
 public:
  virtual ~Objective() = default;

  // One that is named "loss" is logged in place of the cross-entropy.
  [[nodiscard]] virtual std::vector<std::string> metric_names() const { return {}; }

  // How many terms a step's metrics are the mean of.
  [[nodiscard]] virtual int64_t terms_in(const TokenCounts& step) const { return step.trained; }
  // Whether its passes have dropout, router noise and a capacity.
  [[nodiscard]] virtual bool has_noise() const { return true; }

  // `log_probs` returns [M] fp32. Each call costs a forward pass of the head, which otherwise runs
  // only once, fused with its backward pass. This must not wait for the device.
  [[nodiscard]] virtual Weighting weigh(const Batch& batch,
                                        c10::function_ref<Tensor()> log_probs) const = 0;
};

// The one that `config.train.objective` names.
std::unique_ptr<const Objective> make_objective(const Config& config);

}  // namespace conclave
