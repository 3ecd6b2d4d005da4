#pragma once

#include "core/config.h"
#include "launch/event_file.h"
#include "launch/job.h"

namespace conclave {

// The leader's hold on a run folder. While it lives, no other job can write there.
class RunFolder {
 public:
  // Creates the folder if need be. One that is in use, or cannot be written, is an InputError.
  explicit RunFolder(Path path);

  // Gets ready to go on from `step`: moves the damaged checkpoints aside, removes unfinished ones,
  // drops the metrics of later steps, and records the configuration.
  void begin(const Config& config, int64_t step, const std::vector<Path>& damaged);

  void append_metrics(const Json& line);
  void sync_metrics();

 private:
  Path path_;
  FileHandle lock_;
  std::unique_ptr<OutputFile> metrics_;
  std::unique_ptr<EventFile> events_;
};

// Refuses a run folder that a later release wrote.
void check_run_version(const Path& run);

// Creates an output folder if need be, and keeps other jobs out while the handle lives.
FileHandle lock_folder(const Path& folder);

// Collective. Refuses a run folder, made by the leader, that some rank cannot see or write to.
void check_shared(const Job& job, const Path& run);

}  // namespace conclave
