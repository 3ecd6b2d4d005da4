#pragma once

#include "core/config.h"
#include "launch/job/job.h"
#include "launch/metrics/event_file.h"
#include "launch/run/folder_lock.h"
#include "launch/run/run_changes.h"

namespace conclave {

// Rank 0's handle to a run folder. It holds a lock that keeps other jobs from writing there.
class RunFolder {
 public:
  // Creates the folder if needed. A folder that is in use or cannot be written is an InputError.
  explicit RunFolder(Path path);

  // Removes files that killed jobs have left behind. A failure only logs a warning.
  void tidy() const;

  // Whether the folder has a config.yaml, which `begin` writes.
  [[nodiscard]] bool has_record() const;

  // Resumes the run after `step`, which is 0 for a new run or branch. Moves the `damaged`
  // checkpoints aside, drops the metrics and changes of later steps, and writes the config and the
  // new `changes`.
  void begin(const Config& config, int64_t step, const std::vector<Path>& damaged,
             const std::vector<Change>& changes);

  // Call these three after `begin`. Each rewrites the settings and metrics if they were deleted.
  void append_metrics(const Json& line);
  void sync_metrics();
  void restore_if_deleted();

  // Call these three before `begin`.
  // The validations up to `step` that compare with those after `changes`. `is_saved` says of each
  // whether its checkpoint is there.
  [[nodiscard]] Json validations_up_to(int64_t step, const std::vector<Change>& changes) const;
  // Returns the metrics line of `step` if a signal interrupted its validation, or else null.
  [[nodiscard]] Json line_awaiting_validation(int64_t step) const;
  // Adds the validation's fields to that line, both in `line` and on disk.
  void complete_validation(Json& line, const Json& fields) const;

  // Writes routing.json, unless `record` is null.
  void write_routing(const Json& record);

 private:
  void replace_metrics(const std::string& text);
  [[nodiscard]] std::string written_metrics() const;
  void write_settings() const;

  Path path_;
  FolderLock lock_;
  Json changes_;
  std::string config_;
  std::string routing_;
  std::unique_ptr<OutputFile> metrics_;
  std::unique_ptr<InputFile> metrics_reader_;  // can still read metrics.jsonl after it is deleted
  int64_t metrics_bytes_ = 0;
  std::unique_ptr<EventFile> events_;
};

// The changes that a run has been resumed with, in order. Each has `key`, `from`, `to` and the
// first `step` that it applied to. Rejects a run folder that a newer release wrote.
Json read_changes(const Path& run);

// Collective. Throws unless every rank can see and write to the run folder that rank 0 created.
void check_shared(const Job& job, const Path& run);

}  // namespace conclave
