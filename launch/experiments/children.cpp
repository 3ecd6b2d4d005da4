#include "launch/experiments/children.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstring>
#include <ctime>

#include "core/util/error.h"

namespace conclave {
namespace {

constexpr std::array forwarded{SIGINT, SIGTERM, SIGUSR1};
std::array<std::atomic<pid_t>, most_slots> running_children;  // 0 in a free slot
std::atomic<time_t> signalled_at = 0;

// Some programs send a signal twice, so a SIGINT is escalated to SIGTERM only if it comes over a
// second after the first signal.
void forward_signal(int number) {
  if (signalled_at == 0) signalled_at = time(nullptr);
  const int sent = number == SIGINT && time(nullptr) > signalled_at + 1 ? SIGTERM : SIGUSR1;
  for (const pid_t child : running_children) {
    if (child > 0) kill(child, sent);
  }
}

}  // namespace

Children::Children() {
  for (size_t i = 0; i < forwarded.size(); ++i)
    earlier_handlers_[i] = std::signal(forwarded[i], forward_signal);
}

Children::~Children() {
  for (size_t i = 0; i < forwarded.size(); ++i) std::signal(forwarded[i], earlier_handlers_[i]);
}

void Children::start(int64_t slot, std::vector<std::string> command, const Path& log) {
  std::vector<char*> arguments(command.size() + 1);
  for (size_t i = 0; i < command.size(); ++i) arguments[i] = command[i].data();
  const FileHandle output(std::fopen(log.c_str(), "we"), std::fclose);
  if (!output) fail("cannot write ", log.string(), ": ", std::strerror(errno));
  const int descriptor = fileno(output.get());
  const pid_t child = fork();
  if (child == 0) {
    setsid();  // otherwise Ctrl-C would reach mpirun, which would kill its ranks
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(descriptor, STDOUT_FILENO);
    dup2(descriptor, STDERR_FILENO);
    execvp(arguments[0], arguments.data());
    _exit(127);
  }
  if (child < 0) fail("cannot run ", command[0], ": ", std::strerror(errno));
  running_children.at(slot) = child;
  if (was_signalled()) kill(child, SIGUSR1);  // the signal came while it was being started
}

Children::Ended Children::wait_for_one() {
  for (int status = 0;;) {
    const pid_t child = waitpid(-1, &status, 0);
    if (child < 0) fail("cannot wait for mpirun: ", std::strerror(errno));
    for (int64_t slot = 0; slot < most_slots; ++slot) {
      if (running_children[slot] != child) continue;
      running_children[slot] = 0;
      return {slot, WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status)};
    }
  }
}

bool Children::was_signalled() { return signalled_at != 0; }

}  // namespace conclave
