#pragma once

// Which experts each validation set favours, and which tokens each expert does: routing.json.

#include "launch/run/validation.h"

namespace conclave {

constexpr int64_t routing_version = 1;

// Zeroed counts for the tokens that are most frequent in the sets.
TokenRouting watch_frequent_tokens(const ShardedModel& model,
                                   const std::vector<ValidationSet>& sets);

// Collective. `results` are the sets' evaluations, which have added to `routing`.
Json describe_routing(const ShardedModel& model, const Validation& validation,
                      const std::vector<Evaluation>& results, const TokenRouting& routing,
                      int64_t step);

}  // namespace conclave
