#include "core/kernels/support/trace.h"

#include <chrono>
#include <exception>

namespace conclave {
namespace {

thread_local Timeline* recording = nullptr;

}  // namespace

Timeline::Timeline(std::function<void()> synchronize) : synchronize_(std::move(synchronize)) {
  recording = this;
}

Timeline::~Timeline() { recording = nullptr; }

int64_t Timeline::now() const {
  if (std::uncaught_exceptions() == 0) synchronize_();
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::array<double, phase_names.size()> Timeline::own_seconds() const {
  std::array<double, phase_names.size()> seconds{};
  for (const Span& span : spans_) {
    seconds[static_cast<size_t>(span.phase)] +=
        static_cast<double>(span.end - span.begin - span.nested) * 1e-9;
  }
  return seconds;
}

TraceRange::TraceRange(Phase phase) {
  push_profiler_range(phase_names[static_cast<size_t>(phase)]);
  if (!recording) return;
  recording->open_.push_back(recording->spans_.size());
  recording->spans_.push_back({phase, recording->now(), 0, 0});
}

TraceRange::~TraceRange() {
  pop_profiler_range();
  if (!recording) return;
  Timeline::Span& span = recording->spans_[recording->open_.back()];
  span.end = recording->now();
  recording->open_.pop_back();
  if (recording->open_.empty()) return;
  recording->spans_[recording->open_.back()].nested += span.end - span.begin;
}

}  // namespace conclave
