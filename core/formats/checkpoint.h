#pragma once

// The checkpoint format; docs/checkpoints.md describes it. Tensors are named by parameter and
// global slice, so a reader needs no knowledge of the layout that wrote them.

#include "core/data/tokens/data_record.h"
#include "core/formats/safetensors.h"
#include "core/model/spec.h"
#include "core/tokenizer/tokenizer.h"
#include "core/util/error.h"

namespace conclave {

constexpr int64_t checkpoint_version = 2;

// Elements [start, start + size) of a flattened fp32 tensor.
struct Slice {
  std::string tensor;
  int64_t start;
  int64_t size;

  [[nodiscard]] std::string key() const;  // "head[0:4096]", its name in a safetensors file
};

struct CheckpointFile {
  std::string name;
  bool is_optimizer_state;
  std::vector<Slice> slices;
  int64_t bytes = 0;
  uint32_t crc32 = 0;
  uint64_t digest = 0;  // its share of the weights' digest
};

struct Progress {
  int64_t step = 0;       // completed
  int64_t sequences = 0;  // taken from the training data
  int64_t unfilled = 0;   // the tokens by which those fell short of the context length, in all
  int64_t sampled = 0;  // the tokens of completions and their prompts, whose rows count as unfilled
};

// The model that a run began with. A LoRA checkpoint leaves out its frozen weights.
struct BaseRecord {
  std::string location;  // a folder, or a Hub name with its commit
  std::string digest;
  bool is_unbiased = false;  // it has merged adapters, and bf16 rounds those without bias
  std::string format;        // of a LoRA run's frozen matrices, as `name_formats` gives it
};

struct Manifest {
  Progress progress;
  std::string config_json;
  SharedTokenizer tokenizer;
  std::map<std::string, std::vector<int64_t>> shapes;  // by parameter
  std::vector<CheckpointFile> files;
  // placement[layer][expert] is the expert's rank within its expert group. A resume on the same
  // layout restores it, and so gives the same bits.
  std::vector<std::vector<int64_t>> placement;
  // Likewise for the copies of experts: four numbers for each, which are a rank of the job, a
  // layer, a spare slot of that rank, and the expert in it.
  std::vector<int64_t> copies;
  DataRecord data;             // empty in version 1
  BaseRecord base;             // empty for a run from scratch
  std::string teacher_digest;  // under distillation

  // A hash of the weights' names, positions and bits, in 16 hex digits. It does not depend on how
  // they are cut into slices.
  [[nodiscard]] std::string digest() const;
};

// The shapes of the parameters that a checkpoint holds: all that are not frozen.
std::map<std::string, std::vector<int64_t>> stored_shapes(const Config& config);

// Gives the elements of one slice from `offset` on.
using SliceReader = std::function<void(int64_t offset, std::span<float> out)>;

// Writes and syncs one file, a piece at a time, and fills in its size and checksums. There is a
// reader for each slice.
void write_checkpoint_file(const Path& folder, CheckpointFile& file,
                           const std::vector<SliceReader>& readers);

// Writes manifest.json, and the tokenizer beside it.
void write_manifest(const Path& folder, const Manifest& manifest);

// A rank's list of files as text, to send to the rank that writes the manifest.
std::string encode_files(const std::vector<CheckpointFile>& files);
std::vector<CheckpointFile> decode_files(const std::string& text);

// A checkpoint that this release cannot use. It is not damaged, so it must not be passed over.
class NewerFormat : public InputError {
 public:
  using InputError::InputError;
};

// Opening checks the manifest, and that its slices cover every parameter exactly once.
// Every fault names the file. A plain InputError is proof of damage: bytes that were read and are
// wrong, or a file that the folder's listing lacks. Any other failure to read is a StorageError.
class Checkpoint final : public TensorSource {
 public:
  explicit Checkpoint(Path folder);

  [[nodiscard]] const Path& folder() const { return folder_; }
  [[nodiscard]] const Manifest& manifest() const { return manifest_; }

  // Reads the whole file, and compares its size and checksum with the manifest's.
  void verify(const CheckpointFile& file) const;

  void read(const std::string& name, int64_t start, std::span<float> out) const override;
  [[nodiscard]] bool holds(const std::string& tensor) const { return pieces_.contains(tensor); }

 private:
  struct Piece {
    Slice slice;
    size_t file;
  };

  void check_coverage(const std::string& tensor, int64_t size) const;

  Path folder_;
  Manifest manifest_;
  std::map<std::string, std::vector<Piece>> pieces_;  // by tensor, in order of start
  mutable std::map<size_t, SafetensorsFile> opened_;
};

Path checkpoint_folder(const Path& run, int64_t step);

// What a checkpoint's folder is called while it is being written or removed.
Path draft_of(const Path& checkpoint);

// The step in the name of a folder that `list_checkpoints` gives.
int64_t step_of(const Path& checkpoint);

// In a checkpoint's folder, this file lists the LoRA runs that have it as their base.
constexpr const char* adapters_file = "adapters.txt";

// Removes the checkpoints before `newest` that are not milestones, bases of adapters, or among the
// last `keep` up to it, and what interrupted saves have left behind. Only for the holder of the
// run's lock. It does what it can, and returns a warning for each failure.
std::vector<std::string> prune_checkpoints(const Path& run, const Path& newest = {},
                                           const CheckpointConfig& kept = {});

// The finished checkpoints of a run, newest first. Their contents are not looked at.
std::vector<Path> list_checkpoints(const Path& run);

// RUN/best is a link to the checkpoint that validated best, which is never pruned. The first
// returns an empty path if there is none.
Path best_checkpoint(const Path& run);
void link_best(const Path& run, const Path& checkpoint);

}  // namespace conclave
