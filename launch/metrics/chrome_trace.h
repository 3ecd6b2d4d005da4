#pragma once

#include <optional>

#include "core/kernels/support/trace.h"
#include "core/util/files.h"
#include "launch/job/job.h"

namespace conclave {

// Records the first steps, and writes them for Perfetto or chrome://tracing with a row per rank.
// Every method is collective.
class ChromeTrace {
 public:
  // An empty `file` turns tracing off. Throws if the file cannot be written.
  ChromeTrace(const Job& job, const Device& device, Path file);

  [[nodiscard]] bool is_recording() const { return timeline_.has_value(); }
  void after_step();
  void finish();

 private:
  const Job& job_;
  Path file_;
  int64_t steps_ = 0;
  std::optional<Timeline> timeline_;
};

}  // namespace conclave
