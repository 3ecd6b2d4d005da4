#include "parallel/state/checkpoint_writer.h"

#include <ATen/ops/empty.h>
#include <sys/resource.h>

#include <cstring>

#include "core/util/json.h"
#include "core/util/stopwatch.h"

namespace conclave {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

// Runs `action` with retries. False means that a file or folder that it needs has been deleted.
bool unless_deleted(const std::function<void()>& action) {
  try {
    with_retries(action);
    return true;
  } catch (const StorageError& error) {
    if (error.code != std::errc::no_such_file_or_directory) throw;
    return false;
  }
}

// Returns the path of something that has vanished, or nothing if the checkpoint is in place.
std::string put_in_place(const Path& checkpoint, const Manifest& manifest) {
  const Path draft = draft_of(checkpoint);
  Path missing;
  const auto is_whole = [&](const Path& folder) {
    with_retries([&] {
      for (const CheckpointFile& file : manifest.files) {
        if (!fs::exists(folder / file.name)) missing = folder / file.name;
      }
    });
    return missing.empty();
  };
  const bool went_through = unless_deleted([&] {
    if (!is_whole(draft)) return;
    write_manifest(draft, manifest);
    sync_folder(draft);
    with_retries([&] { fs::rename(draft, checkpoint); });
    sync_folder(checkpoint.parent_path());
    if (!is_whole(checkpoint)) with_retries([&] { fs::rename(checkpoint, draft); });
  });
  return went_through ? missing : draft;
}

}  // namespace

CheckpointWriter::CheckpointWriter(Path run, CheckpointConfig kept, Manifest description,
                                   std::shared_ptr<Communicator> world,
                                   std::function<void(const SaveReport&)> on_saved)
    : run_(std::move(run)),
      kept_(std::move(kept)),
      manifest_(std::move(description)),
      world_(std::move(world)),
      on_saved_(std::move(on_saved)) {}

void CheckpointWriter::prepare(const Trainer& trainer, bool uses_copy) {
  uses_copy_ = uses_copy;
  int64_t state_bytes = 0;  // the optimizer's file is the larger of a rank's two
  for (const Shard& shard : trainer.store().shards()) {
    for (const Segment& segment : shard.segments) {
      state_bytes += 4 * std::ssize(shard.state) * segment.size;
    }
    for (const Tensor& tensor : uses_copy ? shard.kept() : std::vector<Tensor>()) {
      snapshot_.push_back(at::empty(tensor.sizes(), tensor.dtype()));
    }
  }
  if (rlimit limit{};
      getrlimit(RLIMIT_FSIZE, &limit) == 0 && std::cmp_greater(state_bytes, limit.rlim_cur)) {
    fail("cannot save in ", run_.string(), ": File too large: a checkpoint has a file of ",
         as_bytes(state_bytes), ", and `ulimit -f` allows ", as_bytes(limit.rlim_cur));
  }
  reserving_ = std::async(std::launch::async, [this] {
    for (const Tensor& copy : snapshot_) std::memset(copy.data_ptr(), 0, copy.nbytes());
  });
}

// `used` counts the tensors of the snapshot that earlier shards have taken.
Shard CheckpointWriter::copy_of(const Shard& shard, size_t& used) {
  const auto copy = [&](const Tensor& tensor) {
    Tensor& host = snapshot_[used++];
    if (host.numel() != tensor.numel()) {  // experts have moved
      host.reset();
      host = at::empty(tensor.sizes(), tensor.dtype());
    }
    return host.copy_(tensor);
  };
  // It takes only the bucket's key, so that the buffers of experts that move can be freed.
  Shard copied{{.bucket = {BucketKey(shard.bucket)},
                .value = copy(shard.value),
                .low_bits = shard.low_bits.defined() ? copy(shard.low_bits) : Tensor()}};
  std::ranges::transform(shard.state, std::back_inserter(copied.state), copy);
  return copied;
}

void CheckpointWriter::save(const Trainer& trainer, bool is_best) {
  finish();
  is_best_ = is_best;
  const Stopwatch pause;
  if (reserving_.valid()) reserving_.get();
  manifest_.progress = trainer.progress();
  manifest_.placement.clear();
  for (const Placement& placement : trainer.model().placements()) {
    manifest_.placement.push_back(placement.owners());
  }
  manifest_.copies.clear();
  for (const std::string& text : gather_texts(*world_, to_line(trainer.list_copies()))) {
    const std::vector<int64_t> own = Json::parse(text);
    manifest_.copies.insert(manifest_.copies.end(), own.begin(), own.end());
  }
  const auto suffix = concat("-", zero_padded(world_->rank(), 5), ".safetensors");
  Contents weights{.file = {"weights" + suffix, false}};
  Contents optimizer{.file = {"optimizer" + suffix, true}};
  contents_.clear();
  size_t used = 0;
  for (const Shard& shard : trainer.store().shards()) {
    const auto source = std::make_shared<Shard>(uses_copy_ ? copy_of(shard, used) : shard);
    const std::vector<std::string> prefixes = stored_prefixes(shard.bucket.optimizer);
    for (size_t stored = 0; stored < prefixes.size(); ++stored) {
      Contents& contents = stored == 0 ? weights : optimizer;
      for (const Segment& segment : shard.segments) {
        contents.file.slices.push_back(
            {prefixes[stored] + segment.name, segment.start, segment.size});
        contents.readers.emplace_back(
            [source, stored, first = segment.offset](int64_t offset, std::span<float> out) {
              source->read(stored, first + offset, out);
            });
      }
    }
  }
  if (!uses_copy_) trainer.model().runtime().device.synchronize();  // the thread has another stream
  report_ = {checkpoint_folder(run_, trainer.progress().step), pause.seconds(), 0, uses_copy_};
  contents_ = {weights, optimizer};
  std::erase_if(contents_, [](const Contents& contents) { return contents.file.slices.empty(); });
  start_writing();
  if (uses_copy_) return;
  finish();
  contents_.clear();
}

// A file that could not be written, since its folder was deleted, is listed all the same, and
// rank 0 finds it missing.
void CheckpointWriter::start_writing() {
  writing_ = std::async(std::launch::async, [this] {
    const Stopwatch writing;
    const Path draft = draft_of(report_.checkpoint);
    std::vector<CheckpointFile> written;
    try {
      for (const Contents& contents : contents_) {
        written.push_back(contents.file);
        with_retries([&] {
          fs::create_directories(draft);
          write_checkpoint_file(draft, written.back(), contents.readers);
        });
      }
    } catch (const StorageError& error) {
      std::error_code ignored;
      for (const CheckpointFile& file : written) fs::remove(draft / file.name, ignored);
      fs::remove(draft, ignored);
      if (error.code != std::errc::no_such_file_or_directory) throw;
    }
    report_.writing_seconds += writing.seconds();
    return written;
  });
}

void CheckpointWriter::poll() {
  if (publishing_.valid() && publishing_.wait_for(0s) == std::future_status::ready) {
    conclude();
  }
  if (writing_.valid() && written_everywhere()) publish();
}

void CheckpointWriter::finish() {
  constexpr int most_attempts = 3;
  for (int attempt = 1;; ++attempt) {
    // Ranks keep answering each other while they wait, so a slow disk is not taken for a lost rank.
    while (writing_.valid() || on_any_rank(*world_, publishing_.valid())) {
      if (writing_.valid()) writing_.wait_for(100ms);
      if (publishing_.valid()) publishing_.wait_for(100ms);
      poll();
    }
    if (!vanished_.empty() && attempt == most_attempts) {
      fail("rank 0 cannot see ", vanished_,
           ". The run folder (output) must be on a file system that all hosts share");
    }
    if (!on_any_rank(*world_, !std::exchange(vanished_, {}).empty())) return;
    start_writing();
  }
}

void CheckpointWriter::conclude() {
  vanished_ = publishing_.get();
  if (vanished_.empty()) on_saved_(report_);
}

bool CheckpointWriter::written_everywhere() {
  const bool done = writing_.wait_for(0s) == std::future_status::ready;
  if (done) writing_.get();
  return !on_any_rank(*world_, !done);
}

void CheckpointWriter::publish() {
  const std::vector<std::string> lists =
      gather_texts(*world_, encode_files(std::exchange(writing_, {}).get()));
  if (world_->rank() != 0) return;
  manifest_.files.clear();
  for (const std::string& list : lists) {
    std::ranges::move(decode_files(list), std::back_inserter(manifest_.files));
  }
  CheckpointConfig kept = kept_;
  if (keeps_all_ || kept.keep == 0) kept.keep = INT64_MAX;
  publishing_ = std::async(std::launch::async, [this, kept] {
    const Stopwatch writing;
    std::string vanished = put_in_place(report_.checkpoint, manifest_);
    if (vanished.empty() && is_best_) link_best(run_, report_.checkpoint);
    if (vanished.empty()) report_.warnings = prune_checkpoints(run_, report_.checkpoint, kept);
    report_.writing_seconds += writing.seconds();
    return vanished;
  });
}

}  // namespace conclave
