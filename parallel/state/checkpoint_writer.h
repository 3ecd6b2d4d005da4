#pragma once

#include <future>

#include "core/formats/checkpoint.h"
#include "parallel/train/trainer.h"

namespace conclave {

struct SaveReport {
  Path checkpoint;
  double pause_seconds;               // how long training waited for the copy in memory
  double writing_seconds;             // how long the threads then took to write it
  bool is_from_copy;                  // if not, training waited for the writing too
  std::vector<std::string> warnings;  // about old checkpoints that could not be removed
};

// Saves checkpoints. On each rank a thread writes the shards to a draft folder, a piece at a time:
// from a copy in host memory while training goes on, or else from the shards themselves. Once all
// have, rank 0 adds the manifest, renames the folder into place and removes the oldest checkpoints.
// All but `prepare` are collective, and raise any error that this rank's thread has met. A save
// whose files are deleted meanwhile is written again.
class CheckpointWriter {
 public:
  // `description` gives the manifest's fields other than progress, placement, copies and files.
  // `world` takes host tensors. `on_saved` is called on rank 0, from `poll` or `finish`.
  CheckpointWriter(Path run, CheckpointConfig kept, Manifest description,
                   std::shared_ptr<Communicator> world,
                   std::function<void(const SaveReport&)> on_saved);

  // Fails if this process may not write files as large as its share. With `uses_copy`, which must
  // be the same on all ranks, a thread touches the copy's memory, so that no save waits for page
  // faults.
  void prepare(const Trainer& trainer, bool uses_copy);

  // Returns once training may go on. It first waits for the previous save.
  // With `is_best`, the run's link to its best checkpoint moves to this one once it is in place.
  void save(const Trainer& trainer, bool is_best = false);

  // Advances a save in progress, without waiting. Call it between steps.
  void poll();

  // While this is set, no checkpoint is removed: the newest may hold a model that has diverged.
  void keep_all(bool keeps_all) { keeps_all_ = keeps_all; }

  // Returns once the last save is in place.
  void finish();

 private:
  struct Contents {
    CheckpointFile file;
    std::vector<SliceReader> readers;
  };

  [[nodiscard]] Shard copy_of(const Shard& shard, size_t& used);
  void start_writing();
  [[nodiscard]] bool written_everywhere();
  void publish();
  void conclude();

  Path run_;
  CheckpointConfig kept_;
  bool keeps_all_ = false;
  bool uses_copy_ = false;
  bool is_best_ = false;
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
