#pragma once

namespace conclave {

// Names a scope in a profiler's timeline: an NVTX range in the CUDA build, and otherwise nothing.
class TraceRange {
 public:
  explicit TraceRange(const char* name);
  ~TraceRange();  // NOLINT(performance-trivially-destructible): not in the CUDA build
  TraceRange(const TraceRange&) = delete;
  TraceRange& operator=(const TraceRange&) = delete;
};

}  // namespace conclave
