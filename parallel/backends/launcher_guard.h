#pragma once

namespace conclave {

// Kills an mpirun that hangs. After a failure mpirun waits for its daemon on every host, for ever
// if a host is unreachable. So in a multi-host job, local rank 0 on mpirun's host forks a guard
// process. If that rank ends without calling `dismiss`, the guard gives mpirun five seconds to exit
// and then kills it.
class LauncherGuard {
 public:
  // The constructor forks, so call it before MPI is initialised.
  LauncherGuard();
  LauncherGuard(const LauncherGuard&) = delete;
  LauncherGuard& operator=(const LauncherGuard&) = delete;

  void dismiss();

 private:
  int pipe_ = -1;
  int guard_ = 0;
};

}  // namespace conclave
