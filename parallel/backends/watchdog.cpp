#include "parallel/backends/watchdog.h"

#include "core/util/error.h"

namespace conclave {

Watchdog::Watchdog(double timeout_seconds,
                   std::function<std::string(const std::string&)> explain_stall,
                   std::function<void(const std::string&)> on_failure)
    : timeout_seconds_(timeout_seconds),
      explain_stall_(std::move(explain_stall)),
      thread_([this, on_failure = std::move(on_failure)](const std::stop_token& stop) {
        try {
          while (!stop.stop_requested()) {
            poll_oldest();
            std::this_thread::sleep_for(std::chrono::milliseconds(10));
          }
        } catch (const std::exception& error) {
          on_failure(error.what());
        }
      }) {}

void Watchdog::watch(std::string name, std::function<State()> poll) {
  const std::scoped_lock lock(mutex_);
  watched_.push_back({std::move(name), std::move(poll), {}});
}

void Watchdog::poll_oldest() {
  const std::scoped_lock lock(mutex_);
  while (!watched_.empty()) {
    Watched& oldest = watched_.front();
    const State state = oldest.poll();
    if (state == State::queued) oldest.running_for = {};
    if (state == State::running && oldest.running_for.seconds() > timeout_seconds_) {
      fail(explain_stall_(oldest.name));
    }
    if (state != State::finished) return;
    watched_.pop_front();
    if (!watched_.empty()) watched_.front().running_for = {};
  }
}

}  // namespace conclave
