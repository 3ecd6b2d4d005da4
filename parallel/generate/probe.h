#pragma once

#include "core/data/tokens/sequences.h"
#include "parallel/generate/generator.h"

namespace conclave {

// A few short samples, for `verify`. Their prompts have several lengths, and are from the data.
class GenerationProbe {
 public:
  GenerationProbe(const Config& config, const Sequences& data);

  // Both are collective.
  [[nodiscard]] std::vector<Sample> generate(const ShardedModel& model, int64_t batch) const;
  // The mean difference, in nats, between a token's log-probability and a training pass's. It is 0
  // only if all are equal. A largest one would show little but a rounding that flips a routing.
  [[nodiscard]] double gap_to_training(const ShardedModel& model,
                                       std::span<const Sample> samples) const;

 private:
  std::vector<GenerationRequest> requests_;
};

}  // namespace conclave
