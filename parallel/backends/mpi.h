#pragma once

#include "parallel/backends/launcher_guard.h"
#include "parallel/comm/communicator.h"

namespace conclave {

class MpiEngine;

struct LinkLimits {
  double timeout_seconds = 300;
  int64_t piece_bytes = int64_t{1} << 30;  // MPI counts are 32-bit, so larger messages are split
};

// Starts MPI if a launcher started this process, and otherwise stands for a job of one rank.
// Create one per process; it fails if MPI has been started already.
// Call `finish` on the way out, unless the job is being aborted.
class MpiSession {
 public:
  MpiSession();
  ~MpiSession();
  void finish(const LinkLimits& limits);

  // The communicator of all ranks. It takes tensors on any device, and carries them through host
  // memory.
  [[nodiscard]] std::shared_ptr<Communicator> world(const LinkLimits& limits) const;

  // Records the current step, which the message about a missed deadline names.
  void note_step(int64_t step) const;

  [[nodiscard]] bool has_launcher() const { return engine_ != nullptr; }
  // Throws an InputError if a launcher has started several processes that MPI has not joined.
  void check_launch() const;

  static std::string library_version();

 private:
  LauncherGuard guard_;
  std::unique_ptr<MpiEngine> engine_;  // null without MPI
};

}  // namespace conclave
