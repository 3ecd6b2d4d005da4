#pragma once

#include "parallel/state/parameter_store.h"
#include "parallel/train/schedule.h"
#include "parallel/train/sharded_model.h"

namespace conclave {

// What a schedule's actions use, beside the model.
struct ScheduleContext {
  const Totals* totals = nullptr;  // if set, the losses and the routing are added to it
  // A schedule for training needs all three.
  const Objective* objective = nullptr;
  ParameterStore* store = nullptr;
};

// Collective. Takes this rank's micro-batches through a schedule, an action at a time. The ranks of
// a context group pass the same ones.
void run_schedule(const std::vector<Action>& schedule, const ShardedModel& model,
                  std::span<const Batch> micro_batches, const ScheduleContext& context);

}  // namespace conclave
