#include "launch/experiments/child.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstring>
#include <ctime>

#include "core/util/error.h"

namespace conclave {
namespace {

constexpr std::array forwarded{SIGINT, SIGTERM, SIGUSR1};
std::atomic<pid_t> running_child = 0;
std::atomic<time_t> signalled_at = 0;

// Some programs send a signal twice, so a SIGINT is escalated to SIGTERM only if it comes over a
// second after the first signal.
void forward_signal(int number) {
  if (signalled_at == 0) signalled_at = time(nullptr);
  kill(running_child, number == SIGINT && time(nullptr) > signalled_at + 1 ? SIGTERM : SIGUSR1);
}

}  // namespace

ChildResult run_child(std::vector<std::string> command, const Path& log) {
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
  running_child = child;
  signalled_at = 0;
  std::array<void (*)(int), forwarded.size()> handlers{};
  for (size_t i = 0; i < forwarded.size(); ++i)
    handlers[i] = std::signal(forwarded[i], forward_signal);
  int status = 0;
  if (waitpid(child, &status, 0) < 0)
    fail("cannot wait for ", command[0], ": ", std::strerror(errno));
  for (size_t i = 0; i < forwarded.size(); ++i) std::signal(forwarded[i], handlers[i]);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), signalled_at != 0};
}

}  // namespace conclave
