#include "launch/job/stop_request.h"

#include <atomic>
#include <csignal>

#include "launch/config/resolve.h"
#include "launch/job/job.h"
#include "launch/job/log.h"

namespace conclave {
namespace {

std::atomic<int> caught_signal = 0;

void catch_signal(int number, unsigned flags = 0) {
  struct sigaction action{};
  action.sa_handler = [](int caught) {
    caught_signal = caught;
    std::signal(SIGPIPE, SIG_IGN);  // Ctrl-C also ends a `tee` that the log is piped to
  };
  action.sa_flags = static_cast<int>(SA_RESTART | flags);
  sigaction(number, &action, nullptr);
}

}  // namespace

StopRequest::StopRequest(const Job& job, const StopOptions& options)
    : job_(job), step_(options.step) {
  catch_signal(SIGUSR1);
  job.expect_same({{"--stop-at-step", step_ ? concat(*step_) : "none"}});
  job.run_on_all_ranks([&] {
    if (options.time_limit) seconds_ = parse_duration(*options.time_limit, "--time-limit");
  });
}

void StopRequest::catch_interrupts() {
  catch_signal(SIGTERM);
  catch_signal(SIGINT, SA_RESETHAND);
}

bool StopRequest::is_due(int64_t step, bool saves) const {
  return has_passed(step) || is_urgent(step, saves);
}

bool StopRequest::is_urgent(int64_t step, bool saves) const {
  std::string reason;
  if (seconds_ && since_start_.seconds() >= *seconds_) reason = "the time limit has passed";
  if (const int number = caught_signal) {
    reason = concat("got ", number == SIGUSR1  ? "SIGUSR1"
                            : number == SIGINT ? "SIGINT"
                                               : "SIGTERM");
  }
  if (!on_any_rank(*job_.world(), !reason.empty())) return false;
  log::info(concat(saves ? "saving and " : "", "stopping at step ", step, ": ",
                   job_.first_error(reason)));
  return true;
}

bool StopRequest::is_signalled() const { return on_any_rank(*job_.world(), caught_signal != 0); }

}  // namespace conclave
