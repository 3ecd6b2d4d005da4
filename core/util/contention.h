#pragma once

#include <limits>

namespace conclave {

// Tells whether other work keeps this process's cores busy, from the time that a thread loses to
// the scheduler. Times are seconds on any one clock.
class Contention {
 public:
  void note_delay(double now, double delay) {
    if (delay < least_delay) return;
    if (now - window_start_ > window) {
      window_start_ = now;
      lost_ = 0;
      return;  // one long delay alone, such as a suspended process, proves nothing
    }
    lost_ += delay;
    if (lost_ > window / 3) high_until_ = now + memory;
  }

  [[nodiscard]] bool is_high(double now) const { return now < high_until_; }

 private:
  static constexpr double least_delay = 5e-4;  // under a time slice, and over an interrupt
  static constexpr double window = 0.05;
  static constexpr double memory = 1;

  double window_start_ = std::numeric_limits<double>::lowest();
  double lost_ = 0;
  double high_until_ = std::numeric_limits<double>::lowest();
};

}  // namespace conclave
