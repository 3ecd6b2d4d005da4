#include "parallel/backends/launcher_guard.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <fstream>
#include <utility>

#include "core/util/text.h"

namespace conclave {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

bool should_guard(pid_t parent) {
  std::string name;
  std::ifstream(concat("/proc/", parent, "/comm")) >> name;
  return (name == "prterun" || name == "mpirun" || name == "mpiexec" || name == "orterun") &&
         variable("OMPI_COMM_WORLD_LOCAL_RANK") == "0" &&
         variable("OMPI_COMM_WORLD_LOCAL_SIZE") != variable("OMPI_COMM_WORLD_SIZE");
}

// The guard process. Nothing is written to the pipe: the read returns when the rank ends.
[[noreturn]] void guard(int pipe, pid_t launcher) {
  setsid();                                          // mpirun kills the rank's process group
  for (const int stream : {0, 1, 2}) close(stream);  // mpirun waits for the rank's output to close
  prctl(PR_SET_NAME, "mpirun-guard");
  char nothing = 0;
  if (read(pipe, &nothing, 1) != 0) _exit(0);
  for (int tenths = 0; tenths < 50; ++tenths) {
    if (kill(launcher, 0) != 0) _exit(0);
    usleep(100'000);
  }
  kill(launcher, SIGKILL);
  _exit(0);
}

}  // namespace

LauncherGuard::LauncherGuard() {
  const pid_t launcher = getppid();
  std::array<int, 2> ends{};
  if (!should_guard(launcher) || pipe2(ends.data(), O_CLOEXEC) != 0) return;
  guard_ = fork();
  close(ends[guard_ == 0 ? 1 : 0]);
  if (guard_ == 0) guard(ends[0], launcher);
  pipe_ = ends[1];
}

void LauncherGuard::dismiss() {
  if (guard_ <= 0) return;
  kill(guard_, SIGKILL);
  waitpid(std::exchange(guard_, 0), nullptr, 0);
  close(pipe_);
}

}  // namespace conclave
