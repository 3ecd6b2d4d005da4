#pragma once

namespace conclave {

// After a failure mpirun waits for its daemon on every host, and for one that is cut off it waits
// for ever. So in a job on several hosts, the first rank that is mpirun's own child leaves a small
// process behind. If the rank ends without `dismiss`, that gives mpirun five seconds, and kills it.
class LauncherGuard {
 public:
  // It forks, so make it before MPI starts.
  LauncherGuard();
  LauncherGuard(const LauncherGuard&) = delete;
  LauncherGuard& operator=(const LauncherGuard&) = delete;

  void dismiss();

 private:
  int pipe_ = -1;
  int guard_ = 0;
};

}  // namespace conclave
