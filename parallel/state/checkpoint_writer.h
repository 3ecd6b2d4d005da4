#pragma once

#include <future>

#include "core/formats/checkpoint.h"
#include "parallel/train/trainer.h"

namespace conclave {

struct SaveReport {
  Path checkpoint;
  double pause_seconds;               // how long training waited for the copy in memory
  double writing_seconds;             // how long the threads then took to write it
  std::vector<std::string> warnings;  // about old checkpoints that could not be removed
};

// Saves checkpoints while training goes on. Each rank copies its shards in memory, and a thread
// writes them to a draft folder. Once all have, rank 0 adds the manifest, renames the folder into
// place and removes the oldest checkpoints. All but `reserve` are collective, and raise any
// error that this rank's thread has met. A save whose files are deleted meanwhile is written again.
class CheckpointWriter {
 public:
  // `description` gives the manifest's fields other than progress, placement and files.
  // `world` takes host tensors. `on_saved` is called on rank 0, from `poll` or `finish`.
  CheckpointWriter(Path run, int64_t keep, Manifest description,
                   std::shared_ptr<Communicator> world,
                   std::function<void(const SaveReport&)> on_saved);

  // Has a thread touch the copy's memory, so that the first save does not wait for page faults.
  // Fails if this process may not write files as large as its share.
  void reserve(const Trainer& trainer);

  // Returns once the state has been copied. It first waits for the previous save.
  void save(const Trainer& trainer);

  // Advances a save in progress, without waiting. Call it between steps.
  void poll();

  // While this is set, no checkpoint is removed: the newest may hold a model that has diverged.
  void keep_all(bool keeps_all) { keeps_all_ = keeps_all; }

  // Returns once the last save is in place.
  void finish();

 private:
  struct Contents {
    CheckpointFile file;
    std::vector<const float*> data;  // in the snapshot
  };

  void start_writing();
  [[nodiscard]] bool written_everywhere();
  void publish();
  void conclude();

  Path run_;
  int64_t keep_;
  bool keeps_all_ = false;
  Manifest manifest_;
  std::shared_ptr<Communicator> world_;
  std::function<void(const SaveReport&)> on_saved_;
  SaveReport report_{};
  std::vector<Tensor> snapshot_;  // host copies, reused from save to save
  std::vector<Contents> contents_;
  std::string vanished_;  // on rank 0: what the last save has lost, if it has to be written again
  std::future<void> reserving_;
  std::shared_future<std::vector<CheckpointFile>> writing_;
  std::future<std::string> publishing_;
};

}  // namespace conclave
