#include "launch/hub/progress_bar.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <iostream>
#include <utility>

#include "core/util/text.h"
#include "launch/hub/hub_settings.h"

namespace conclave {
namespace {

size_t terminal_columns() {
  winsize size{};
  ioctl(STDERR_FILENO, TIOCGWINSZ, &size);
  return size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

ProgressBar::ProgressBar(std::string label, int64_t done, int64_t total)
    : label_(std::move(label)),
      done_at_start_(done),
      total_(total),
      is_terminal_(isatty(STDERR_FILENO) == 1),
      next_seconds_(is_terminal_ ? 0.5 : 2) {}

void ProgressBar::show(int64_t done) {
  const double seconds = since_start_.seconds();
  const bool is_due = seconds >= next_seconds_ || (has_shown_ && done == total_);
  if (!is_due || !hub_shows_progress()) return;
  next_seconds_ = seconds + (is_terminal_ ? 0.2 : 10);
  has_shown_ = true;
  is_mid_line_ = is_terminal_;
  // A line that wraps could not be redrawn.
  std::cerr << (is_terminal_ ? "\r" + line(done).substr(0, terminal_columns() - 1) + "\x1b[K"
                             : line(done) + "\n");
}

void ProgressBar::end_line() {
  if (std::exchange(is_mid_line_, false)) std::cerr << "\n";
}

std::string ProgressBar::line(int64_t done) const {
  constexpr int64_t width = 20;
  const auto share_of = [&](int64_t whole) {
    return static_cast<int64_t>(static_cast<double>(done) / static_cast<double>(total_) * whole);
  };
  const int64_t filled = share_of(width);
  std::string text = concat("[", std::string(filled, '#'), std::string(width - filled, '.'), "] ",
                            share_of(100), "% of ", as_bytes(total_));
  const double speed = static_cast<double>(done - done_at_start_) / since_start_.seconds();
  if (speed > 0) text += concat("  ", as_bytes(static_cast<int64_t>(speed)), "/s");
  if (speed > 0 && done < total_)
    text += concat("  ", as_duration(static_cast<double>(total_ - done) / speed), " left");
  return concat(text, "  ", label_);
}

}  // namespace conclave
