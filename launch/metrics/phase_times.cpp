#include "launch/metrics/phase_times.h"

#include <ATen/ops/from_blob.h>

namespace conclave {

PhaseSeconds mean_phase_seconds(const Job& job, const Timeline& timeline, int64_t steps) {
  PhaseSeconds seconds = timeline.own_seconds();
  const Tensor view = at::from_blob(seconds.data(), {std::ssize(seconds)}, at::kDouble);
  job.world()->all_reduce(view)->wait();
  view.div_(steps * job.world()->size());
  return seconds;
}

Json describe_phases(const PhaseSeconds& seconds) {
  Json phases;
  for (size_t i = 0; i < phase_names.size(); ++i) {
    phases[static_cast<Phase>(i) == Phase::step ? "other" : phase_names[i]] = seconds[i];
  }
  return phases;
}

}  // namespace conclave
