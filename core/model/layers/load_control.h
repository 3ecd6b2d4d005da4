#pragma once

// Load balancing that needs no gradient. Nothing here waits for the device.

#include "core/kernels/ops/router.h"
#include "core/model/layers/dispatcher.h"
#include "core/model/layers/moe_spec.h"
#include "core/model/parameters.h"

namespace conclave {

// The buffers that one layer's router carries from step to step.
struct RouterState {
  // `prefix` begins the names of the layer's parameters.
  RouterState(const MoeSpec& spec, const std::string& prefix, const Parameters& parameters);

  [[nodiscard]] bool needs_updates() const {
    return !is_frozen && (selection_bias.defined() || load_shares.defined());
  }

  // `counts`, [E], is each expert's tokens in a whole step, over all ranks. `applies` is a boolean
  // scalar on the device; if it is false, nothing changes.
  void update(const Tensor& counts, const Tensor& applies) const;

  // Each is [E] fp32, or undefined if its option is off.
  const Weight& selection_bias;
  const Weight& load_shares;
  double bias_rate;
  bool is_frozen;
};

// Returns the routing's choices, with -1 for each choice past its expert's capacity. Earlier tokens
// are kept first, so whether a token is dropped never depends on a later one. `all_tokens` are the
// micro-batch's, of which the routing may have only a share.
Choices drop_past_capacity(const Routing& routing, double capacity_factor, int64_t all_tokens);

}  // namespace conclave
