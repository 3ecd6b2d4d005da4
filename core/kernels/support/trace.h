#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <vector>

namespace conclave {

// The phases of a training step. All others are nested in `step`, and `waiting` is nested in
// whichever phase needs a collective's result.
enum class Phase : std::uint8_t {
  attention,
  router,
  dispatch,
  experts,
  combine,
  head,
  gradient_sync,
  optimizer,
  waiting,
  step,
};

inline constexpr std::array phase_names{"attention", "router", "dispatch",      "experts",
                                        "combine",   "head",   "gradient_sync", "optimizer",
                                        "waiting",   "step"};

// While it exists, it records every TraceRange of the thread that created it.
class Timeline {
 public:
  struct Span {
    Phase phase;
    int64_t begin;  // nanoseconds on the host's wall clock
    int64_t end;
    int64_t nested;  // nanoseconds spent in nested ranges
  };

  // `synchronize` is called at the start and end of each range to wait for the device, so that
  // device time is attributed to the right range.
  explicit Timeline(std::function<void()> synchronize);
  ~Timeline();
  Timeline(const Timeline&) = delete;
  Timeline& operator=(const Timeline&) = delete;

  [[nodiscard]] const std::vector<Span>& spans() const { return spans_; }

  // The seconds spent in each phase, excluding nested ranges.
  [[nodiscard]] std::array<double, phase_names.size()> own_seconds() const;

 private:
  friend class TraceRange;
  [[nodiscard]] int64_t now() const;

  std::function<void()> synchronize_;
  std::vector<Span> spans_;
  std::vector<size_t> open_;
};

// Marks a scope for the thread's Timeline, if it has one, and for NVTX in the CUDA build.
class TraceRange {
 public:
  explicit TraceRange(Phase phase);
  ~TraceRange();
  TraceRange(const TraceRange&) = delete;
  TraceRange& operator=(const TraceRange&) = delete;
};

// Open and close an NVTX range; core/kernels/cuda defines them. `number` is appended to the name
// unless it is negative.
void push_profiler_range(const char* name, int64_t number = -1);
void pop_profiler_range();

// Marks a scope as one layer's work, for NVTX.
class LayerRange {
 public:
  explicit LayerRange(int64_t layer) { push_profiler_range("layer", layer); }
  ~LayerRange() { pop_profiler_range(); }
  LayerRange(const LayerRange&) = delete;
  LayerRange& operator=(const LayerRange&) = delete;
};

}  // namespace conclave
