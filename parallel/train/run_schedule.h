#pragma once

#include "parallel/state/parameter_store.h"
#include "parallel/train/schedule.h"
#include "parallel/train/sharded_model.h"

namespace conclave {

// Collective. Takes this rank's micro-batches through a schedule, and adds their losses and routing
// to `totals`. Only a schedule for training needs a `store`.
void run_schedule(const std::vector<Action>& schedule, const ShardedModel& model,
                  ParameterStore* store, const std::vector<Batch>& micro_batches,
                  const Totals& totals);

}  // namespace conclave
