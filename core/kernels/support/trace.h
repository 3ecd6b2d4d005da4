#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <vector>

namespace conclave {

// What a rank is doing. The others lie within `step`, and `waiting` within whichever needs a
// collective's result.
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

constexpr std::array phase_names{"attention", "router",        "dispatch",  "experts", "combine",
                                 "head",      "gradient_sync", "optimizer", "waiting", "step"};

// While it lives, it records the ranges of the thread that made it.
class Timeline {
 public:
  struct Span {
    Phase phase;
    int64_t begin;  // nanoseconds on the host's calendar clock
    int64_t end;
    int64_t nested;  // nanoseconds within ranges that it encloses
  };

  // `synchronize` waits for the device at each range's ends, so that its work counts there.
  explicit Timeline(std::function<void()> synchronize);
  ~Timeline();
  Timeline(const Timeline&) = delete;
  Timeline& operator=(const Timeline&) = delete;

  [[nodiscard]] const std::vector<Span>& spans() const { return spans_; }

  // By phase, each without what is nested in it.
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

// The CUDA folder supplies these two. A number that is not negative follows the name.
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
