#pragma once

#include "core/formats/peft/write.h"
#include "launch/run/stored_model.h"

namespace conclave {

// Refuses a LoRA run that has changed more of its base than an adapter can carry.
void expect_only_adapted(const Config& run, const Config& base);

// A LoRA run, and the published model that its adapter will be loaded onto.
struct AdapterAndBase {
  // Collective. Refuses a base on which the adapter would not give the run's logits. `named` is the
  // base to name in place of the run's own, or empty. A base on the Hub is known by its commit, so
  // its weights are fetched only if `runs_model`.
  AdapterAndBase(const Job& job, const StoredModel& checkpoint, const std::string& named,
                 bool runs_model);

  [[nodiscard]] const Family& family() const;
  // It has the base's public name, if that is known.
  [[nodiscard]] AdapterTarget target(AdapterReader reader) const;

  StoredModel run;
  StoredModel base;
};

}  // namespace conclave
