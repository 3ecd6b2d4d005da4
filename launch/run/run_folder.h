#pragma once

#include "core/config.h"
#include "launch/job/job.h"
#include "launch/metrics/event_file.h"
#include "launch/run/run_changes.h"

namespace conclave {

// The leader's hold on a run folder. While it lives, no other job can write there.
class RunFolder {
 public:
  // Creates the folder if need be. One that is in use, or cannot be written, is an InputError.
  explicit RunFolder(Path path);

  // Removes what killed jobs have left behind. A failure is a warning.
  void tidy() const;

  [[nodiscard]] bool has_record() const;

  // Records that the run goes on after `step`, with these changes: moves the damaged checkpoints
  // aside, drops what is recorded of later steps, and writes the configuration.
  void begin(const Config& config, int64_t step, const std::vector<Path>& damaged,
             const std::vector<Change>& changes);

  // These follow `begin`. If the folder's own files have been deleted, they write them again.
  void append_metrics(const Json& line);
  void sync_metrics();
  void restore_if_deleted();

  // These come before `begin`. The line of `step` if a signal cut its validation short, or null.
  [[nodiscard]] Json line_awaiting_validation(int64_t step) const;
  void complete_validation(Json& line, double loss) const;

 private:
  void replace_metrics(const std::string& text);
  [[nodiscard]] std::string written_metrics() const;
  void write_settings() const;

  Path path_;
  FileHandle lock_;
  Json changes_;
  std::string config_;
  std::unique_ptr<OutputFile> metrics_;
  std::unique_ptr<InputFile> metrics_reader_;  // outlives the file's name
  int64_t metrics_bytes_ = 0;
  std::unique_ptr<EventFile> events_;
};

// The changes that a run has been resumed with, in order, each with the first `step` that had it,
// its `key`, `from` and `to`. Refuses a run folder that a later release wrote.
Json read_changes(const Path& run);

// Creates an output folder if need be, and keeps other jobs out while the handle lives.
FileHandle lock_folder(const Path& folder);

// Collective. Refuses a run folder, made by the leader, that some rank cannot see or write to.
void check_shared(const Job& job, const Path& run);

}  // namespace conclave
