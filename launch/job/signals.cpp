#include "launch/job/signals.h"

#include <semaphore.h>

#include <atomic>
#include <csignal>
#include <thread>

#include "core/util/files.h"

namespace conclave {
namespace {

sem_t arrival;
std::atomic<int> fatal_signal = 0;

// Runs on its own thread, because removing folders is not safe in a signal handler.
[[noreturn]] void clean_up_and_die() {
  while (sem_wait(&arrival) != 0) {
  }
  TempPaths::remove_all_on_signal();
  std::signal(fatal_signal, SIG_DFL);
  std::raise(fatal_signal);
  std::_Exit(128 + fatal_signal);  // PID 1 in a container ignores the signal raised above
}

}  // namespace

void handle_fatal_signals() {
  std::signal(SIGXFSZ, SIG_IGN);
  sem_init(&arrival, 0, 0);
  std::thread(clean_up_and_die).detach();
  const auto wake = [](int number) {
    fatal_signal = number;
    sem_post(&arrival);
  };
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    if (std::signal(number, wake) == SIG_IGN) std::signal(number, SIG_IGN);  // keep nohup's SIG_IGN
  }
}

}  // namespace conclave
