#pragma once

#include "core/model/catalogue.h"
#include "core/model/layers/cost.h"
#include "core/options.h"

namespace conclave {

// The shape of one feed-forward network: an expert, all shared experts together, or a dense layer.
struct MlpSpec {
  int64_t width;        // D
  int64_t inner_width;  // F
  Activation activation;
  bool has_bias;

  // The rows of the first projection, which for a gated activation includes the gate projection.
  [[nodiscard]] int64_t up_width() const { return inner_width * (is_gated(activation) ? 2 : 1); }
  [[nodiscard]] int64_t matrix_size() const { return (up_width() + inner_width) * width; }
  [[nodiscard]] int64_t size() const { return matrix_size() + (has_bias ? up_width() + width : 0); }

  // With `experts`, each parameter has that many copies, which are sharded over the ranks.
  void declare(const Declarer& add, int64_t experts = 0) const;
  // For a network that every token goes through, on its own rank.
  [[nodiscard]] LayerCost cost_per_token(bool on_gpu) const;
};

}  // namespace conclave
