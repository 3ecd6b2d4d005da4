#pragma once

#include "core/kernels/device.h"
#include "launch/trial/trial_process.h"

namespace conclave {

// Returns a verdict for each operation: the one that an earlier start kept in the cache for this
// GPU model, driver, build and shape, or else that of a new trial, which is then kept.
std::vector<Verdict> find_verdicts(const std::vector<Fusable>& operations,
                                   const gpu::TrialShape& shape, const Device& device,
                                   double seconds);

// Where the verdicts are kept. Deleting the folder has them made again.
Path verdicts_folder();

}  // namespace conclave
